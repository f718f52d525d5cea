"""`apply` up to the engine's launch: the real use case, with the cluster left out."""

import json
import subprocess
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tests.support.samples import GIB, board, own_gpus
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.reports import Report
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.errors import Refusal
from tidegate.controller.processes import wiring
from tidegate.controller.processes.applying import Applying
from tidegate.controller.state.checkpoint import History
from tidegate.controller.state.commands import Commands, Wanted
from tidegate.controller.state.snapshot import Engine, Sized
from tidegate.controller.tuning.pins import Pins


class Deployment:
    """It serves on a rank with 6 GiB to spare above its floor, where a token takes 64 KiB."""

    def __init__(self, model_folder, guarded=False, **running):
        self.document, self.folder = {"model": str(model_folder), **running}, model_folder.parent
        resolved, self.board, self.pins, self.trials = examine_document(self.document, self.folder), board(), Pins(), []
        request, offers = wiring.boot_settings(resolved, "cuda").request, own_gpus(8, context_tokens=131072)
        report = Report("", "chat", "sglang", "1", "m", 131072, "", request, tuple(offers.values()))
        sized = None if guarded else Sized(agree(offers, request), report, "")
        self.board.post(history=History("cuda", 1, True, True), sized=sized, engine=Engine(kv_tokens={0: 90_000}))
        parts = SimpleNamespace(board=self.board, commands=Commands(), pins=self.pins)
        self._applying = Applying(resolved, "m", parts, None, None)
        self._applying.keeper, self.has_been_whole = self, True
        self.revisions = self._applying.target(resolved, "m").wanted.revisions
        self._applying._check = lambda new: ()

    def roll_out(self, target):
        if target.wanted.revisions == self.revisions:
            self.live_setup = target.setup_of(0)
        else:
            self.trials.append((target.setup_of(0), target.lifted_pins))
        (outcome := Future()).set_result(None)
        return outcome

    def apply(self, document=None, **changes):
        text = json.dumps((document or self.document) | changes)
        return self._applying.apply(Wanted(text, str(self.folder), {}, dry_run=False))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"memory": {"kv": "7GiB"}}, "memory.kv needs 7.00 GiB"),
        ({"memory": {"kv": "120k tokens"}, "listen": 8001}, "memory.kv needs 7.50 GiB"),
        ({"max_context_tokens": "128k"}, "max_context_tokens needs 8.00 GiB"),
        ({"max_context_tokens": "64k", "memory": {"floor": "5GiB"}}, "max_context_tokens needs 4.00 GiB"),
        ({"max_context_tokens": "64k", "memory": {"limit": "15GiB"}}, "max_context_tokens needs 4.00 GiB"),
    ],
)
def test_what_the_last_boot_shows_cannot_fit_is_refused_before_the_engine_is_touched(model_folder, changes, cause):
    deployment = Deployment(model_folder)
    with pytest.raises(Refusal, match=cause):
        deployment.apply(**changes)
    assert deployment.trials == []
    assert deployment.apply(max_context_tokens="64k", memory={"kv": "5GiB"}).notes == () and deployment.trials


def test_a_change_that_may_free_the_memory_gets_its_trial_with_a_note(model_folder):
    deployment = Deployment(model_folder)
    (note,) = deployment.apply(max_context_tokens="128k", engine_args="--kv-cache-dtype fp8_e4m3").notes
    assert note.startswith("this fits only if the change of engine_args frees memory") and deployment.trials


def test_a_guarded_engine_is_not_asked_for_a_context_beyond_its_cache(model_folder):
    deployment = Deployment(model_folder, guarded=True, memory={"mode": "guard"})
    with pytest.raises(Refusal, match="more than the KV cache's 90,000 tokens"):
        deployment.apply(max_context_tokens="128k")
    assert deployment.apply(max_context_tokens="64k").restarts


@pytest.mark.parametrize(
    ("changes", "lifted"),
    [
        ({"prefill": {"max_chunk_tokens": 1024}}, "chunk_tokens=512"),
        ({"memory": {"kv": "4GiB"}}, "kv_tokens=auto"),
        ({"memory": {"floor": "3GiB"}}, f"floor_bytes={GIB}"),
        ({"env": {"DSV41_PREFILL_EMPTY_CACHE_TOKENS": 4096}}, "empty_cache_tokens=0"),
    ],
)
def test_a_new_value_lifts_the_pin_that_would_override_it_and_no_other(model_folder, changes, lifted):
    deployment = Deployment(model_folder)
    deployment.pins.update({"chunk_tokens": 512, "floor_bytes": GIB, "empty_cache_tokens": 0}, ["kv_tokens"])
    (note,) = deployment.apply(**changes).notes
    assert f"`set {lifted}`, which is lifted" in note and note in deployment.board.events.all()[-1].message
    assert deployment.trials[0][1] == [lifted.partition("=")[0]]


@pytest.mark.parametrize("running", [{}, {"name": "chat", "state_dir": "state", "admin": {"listen": 50052}}])
def test_a_config_for_another_model_keeps_what_cannot_change_unless_it_states_that(model_folder, running):
    (other := model_folder.with_name("other")).symlink_to(model_folder)
    deployment = Deployment(model_folder, **running)
    assert [change.key for change in deployment.apply({"model": str(other)}).changes] == ["model"]
    assert deployment.trials[0][0].identity.name == running.get("name", "model")
    with pytest.raises(Refusal, match=r"name: .* -> other"):
        deployment.apply({"model": str(other), "name": "other"})


def test_a_reference_that_comes_over_the_api_is_taken_from_the_controllers_environment(model_folder, monkeypatch):
    deployment = Deployment(model_folder)
    with pytest.raises(Refusal, match="LEVEL is not set"):
        deployment.apply(env={"LOG": "${LEVEL}"})
    monkeypatch.setenv("LEVEL", "debug")
    assert str(deployment.apply(env={"LOG": "${LEVEL}"}).changes[0]) == "env.LOG: not set -> debug"


def test_a_recipe_does_not_open_an_endpoint_that_named_keys_have_closed(model_folder):
    (model_folder.parent / "keys.yaml").write_text("ci: key-of-the-ci")
    deployment = Deployment(model_folder, listen="0.0.0.0:8000", gateway={"api_keys_file": "keys.yaml"})
    recipe = {"model": str(model_folder), "listen": "0.0.0.0:8000"}
    with pytest.raises(Refusal, match="to anyone"):
        deployment.apply(recipe)
    assert deployment.trials == [] and deployment.apply(recipe, engine_args="--api-key of-the-recipe").notes == ()
    assert "no longer ask" in deployment.apply(recipe, gateway={"api_keys_file": None}).notes[0]


def test_a_certificate_is_taken_from_the_folder_of_the_config_that_is_applied(model_folder, tmp_path):
    for folder in (model_folder.parent, renewed := tmp_path / "renewed"):
        folder.mkdir(exist_ok=True)
        request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=chat -keyout key.pem -out cert.pem"
        subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
    deployment = Deployment(model_folder, gateway={"tls": {"cert_file": "cert.pem", "key_file": "key.pem"}})
    deployment.folder = renewed
    applied = deployment.apply()
    assert not applied.restarts and applied.changes[0].new == str(renewed / "cert.pem")
    (files := deployment.live_setup.gateway_files).refresh(deployment.board.events)
    assert (renewed / "cert.pem").read_text() in files.certificate
