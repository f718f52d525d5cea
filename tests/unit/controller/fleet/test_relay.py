"""What the controller tells the gateway."""

from types import SimpleNamespace

import pytest

from tests.support.faulty_engine import make_certificate
from tests.support.serve import eventually
from tidegate.controller.config.schema import Gateway
from tidegate.controller.fleet.relay import Relay
from tidegate.controller.fleet.table import death_of
from tidegate.controller.replica.gateway_files import GatewayFiles
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.incidents import Incident
from tidegate.workers.gateway.directions import digest_of


@pytest.fixture
def events():
    return EventLog(lambda _: None)


def warnings(events):
    return [event.message for event in events.all() if event.kind == "warning"]


def settle(files, events):
    for _ in range(3):
        files.refresh(events)


@pytest.mark.parametrize(
    ("cause", "counts"), [("lost", False), ("died", True), ("stalled", True), ("out_of_memory", True)]
)
def test_only_a_death_that_a_request_can_have_caused_counts(cause, counts):
    assert death_of(Incident(0, 1, cause, ""), 120).counts == counts


def test_keys_follow_their_file_and_a_bad_one_leaves_the_last_good_keys(tmp_path, events):
    files, path = GatewayFiles(Gateway(api_keys_file="keys"), tmp_path), tmp_path / "keys"
    files.refresh(events)
    assert (files.key_digests, files.unread) == ((), ("key_digests",))
    for text, keys in [("a: one\nb: two", "one two"), ("a: one", "one"), ("a: *hush", "one"), ("# a: one", "")]:
        path.write_text(text)
        settle(files, events)
        assert (files.key_digests, files.unread) == (tuple(map(digest_of, keys.split())), ())
    assert len(warnings(events)) == 2 and "hush" not in str(events.all())


def test_a_file_that_is_being_written_revokes_nothing(tmp_path, events):
    files = GatewayFiles(Gateway(api_keys_file="keys"), tmp_path)
    for text in ("a: one", "", "a: on", "a: one\nb: two"):
        (tmp_path / "keys").write_text(text)
        files.refresh(events)
        assert digest_of("one") in files.key_digests


def test_a_renewed_certificate_is_taken_once_its_key_is_there_too(tmp_path, events):
    make_certificate(tmp_path)
    files = GatewayFiles(Gateway(tls={"cert_file": "cert.pem", "key_file": "key.pem"}), tmp_path)
    files.refresh(events)
    first = files.certificate
    make_certificate(tmp_path)
    (tmp_path / "key.pem").rename(tmp_path / "coming.pem")
    settle(files, events)
    assert files.certificate == first and len(warnings(events)) == 1
    (tmp_path / "coming.pem").rename(tmp_path / "key.pem")
    settle(files, events)
    assert (tmp_path / "cert.pem").read_text() in files.certificate


def test_an_error_is_reported_once_and_the_relay_goes_on(events):
    class Failing(Relay):
        tries = 0

        def now(self):
            self.tries += 1
            raise OSError("too many open files")

    relay = Failing(SimpleNamespace(parts=SimpleNamespace(board=SimpleNamespace(events=events))), None, None)
    with relay.running():
        eventually(lambda: relay.tries >= 3)
    assert len(warnings(events)) == 1 and "too many open files" in warnings(events)[0]


def test_the_gateway_learns_the_names_of_its_keys_but_none_that_may_be_a_key(tmp_path, events):
    (tmp_path / "keys").write_text(f"ci: one\nsk-{'0' * 32}: two\n")
    files = GatewayFiles(Gateway(api_keys_file="keys", request_log="log"), tmp_path)
    files.refresh(events)
    assert files.key_names == {digest_of("one"): "ci", digest_of("two"): "entry 2"}
    assert files.request_log == str(tmp_path / "log")
