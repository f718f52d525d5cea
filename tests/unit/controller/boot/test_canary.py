import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.samples import board
from tidegate.controller.boot.canary import distance, judge, long_tokens
from tidegate.controller.errors import WrongAnswers
from tidegate.controller.state.references import References
from tidegate.workers.engines import canary
from tidegate.workers.engines.canary import CanaryResult
from tidegate.workers.spec import Address


def position(**shares):
    return {token: math.log(share) for token, share in shares.items()}


def result(moon):
    return CanaryResult(((position(moon=moon, sun=1 - moon),), (position(seven=0.9, eight=0.1),)))


def boots(folder, *results):
    """Each opens the file anew, as a new `serve` does."""
    for answers in results:
        references = References(folder, board().events)
        verdict = judge(answers, references.get("a launch"), references.path)
        if verdict.reference:
            references.keep("a launch", verdict.reference)
    return verdict.reason


def test_a_third_boot_is_held_to_what_two_have_agreed_on_and_is_told_how_to_accept_it(tmp_path):
    assert "within 0.280 of the reference, where 0.290" in boots(tmp_path, result(0.9), result(0.88), result(0.62))
    with pytest.raises(
        WrongAnswers, match=r"(?s)short prompt is 0.700.*'moon' at -0.105.*'sun' at -0.223.*canary.json"
    ):
        boots(tmp_path, result(0.2))
    assert "within 0.000" in boots(tmp_path, result(0.9))
    (tmp_path / "canary.json").unlink()
    assert "next boot" in boots(tmp_path, result(0.2))


def test_a_damaged_first_boot_fails_no_sound_one_and_a_model_that_never_agrees_with_itself_fails_none(tmp_path):
    assert "reference from now on" in boots(tmp_path, *map(result, (0.1, 0.9, 0.1, 0.5, 0.9, 0.9)))


def test_a_launch_that_cannot_be_known_again_keeps_no_reference(tmp_path):
    references = References(tmp_path, board().events)
    references.keep("", judge(result(0.9), None, references.path).reference)
    assert references.get("") is None and not references.path.exists()


@pytest.mark.parametrize("first", [position(a=0.499, b=0.501), position(a=0.5, b=0.5)])
def test_what_follows_a_close_choice_that_went_the_other_way_does_not_count(first):
    assert distance((first, position(x=1)), (position(a=0.501, b=0.499), position(y=1))) < 0.01
    assert distance((position(a=0.9, b=0.1), position(x=1)), (position(a=0.8, b=0.2), position(y=1))) == 1


def test_the_long_prompt_has_three_chunks_where_the_context_allows():
    assert [long_tokens(8192, context) for context in (131072, 4096, 8)] == [18432, 4080, 1]


def scored(logprob):
    return 200, {"choices": [{"logprobs": {"top_logprobs": [{"a": logprob}]}}]}


@pytest.mark.parametrize(
    ("with_logprobs", "without", "outcome"),
    [
        (scored(-0.5), None, "compared with these"),
        (scored(None), None, WrongAnswers),
        ((400, "Out of range float values are not JSON compliant: nan"), None, WrongAnswers),
        ((400, "DFLASH does not support return_logprob"), (200, {}), "gives no logprobs"),
        ((400, "no logprobs"), (500, "The model gives NaN logits"), WrongAnswers),
        ((404, "Not Found"), (404, "Not Found"), "does not take it: status 404"),
    ],
)
def test_an_engines_answer_is_read_for_nan_in_whatever_form_it_comes(with_logprobs, without, outcome, tmp_path):
    class Engine(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, answer = with_logprobs if "logprobs" in body else without
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        asked = canary.ask(Address(*server.server_address), None, 100, 10)
        server.shutdown()
    if outcome is WrongAnswers:
        with pytest.raises(WrongAnswers, match="NaN"):
            judge(asked, None, tmp_path)
    else:
        assert outcome in judge(asked, None, tmp_path).reason
