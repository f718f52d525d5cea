"""`models:`."""

import pytest

from tidegate.controller.config.changes import changes, revision_of
from tidegate.controller.config.loading import bind
from tidegate.controller.config.resolved import ResolvedConfig, examine_document
from tidegate.controller.errors import Refusal
from tidegate.controller.state import checkpoint


@pytest.fixture
def examined(model_folder):
    def examine(*models, **top):
        listed = [{"model": str(model_folder), **entry} if isinstance(entry, dict) else entry for entry in models]
        document = bind({"state_dir": "state", "models": listed, **top}, {"KEY": "a-secret-key"})
        return examine_document(document, model_folder.parent).require_sound()

    return examine


def test_top_level_keys_are_the_deployments_or_defaults(examined, model_folder):
    resolved = examined(
        {"name": "a", "env": {"B": "own", "C": None}, "memory": {"limit": "9GiB"}, "engine_args": "--own"},
        {"name": "Org/B:8b", "start": "on_demand", "replicas": 2},
        listen=9000,
        idle_stop_s=60,
        env={"A": "${KEY}", "B": "b", "C": "c"},
        memory={"floor": "1GiB"},
        engine_args="--shared",
        prefix_cache={"keep": False},
    )
    a, b = resolved.entries
    assert (resolved.config.deployment_name, resolved.config.listen.port) == ("models", 9000)
    assert a.config.env == {"A": "a-secret-key", "B": "own"} and b.config.env["C"] == "c"
    assert (a.config.memory.floor, a.config.memory.limit, b.config.memory.limit) == (1 << 30, 9 << 30, None)
    assert (a.config.engine_args, b.config.engine_args) == (["--own"], ["--shared"])
    assert (a.listing.idle_stop_s, b.listing.idle_stop_s) == (None, 60)
    assert (
        resolved.of_replica(b.numbers[1]).state_folder == model_folder.parent / "state/models/model-org-b-8b/replica-1"
    )
    assert checkpoint.loads(ResolvedConfig, checkpoint.dumps(resolved)) == resolved


def test_an_entry_is_named_after_its_model_by_default(examined, model_folder):
    assert examined({}).entries[0].model_name == model_folder.name


@pytest.mark.parametrize(
    ("models", "top", "problem"),
    [
        ([{"name": "a"}, {"name": "a"}], {}, "models[1]: a is also a name of models[0]"),
        ([{"name": "a"}, {"name": "b", "aliases": "a"}], {}, "models[1]: a is also a name of models[0]"),
        ([{"name": "a/b"}, {"name": "A:B"}], {}, "models[1]: A:B and a/b would get one folder"),
        ([{}], {"model": "m"}, "model: it cannot stand beside `models`"),
        ([], {}, "models: it must be a list with at least one entry"),
        (["m"], {}, "models[0]: it must be a mapping"),
        ([{"listen": 8001}], {}, "models[0].listen: this is the whole deployment's"),
        ([{"model": None}], {}, "models[0].model: this key is required"),
        ([{"name": "a\tb"}], {}, "models[0].name: 'a\\tb' is not a name"),
        ([{"start": "lazy"}], {}, "models[0].start: 'lazy' is not known"),
        ([{"idle_stop_s": 5}], {}, "models[0]: idle_stop_s is only for a model with `start: on_demand`"),
        ([{"idle_stop": 5}], {}, "models[0].idle_stop: unknown key; did you mean idle_stop_s?"),
        ([{"env": {"A": "${UNSET}"}}], {}, "models[0].env.A: "),
        ([{}], {"parallel": {"tp": 0}}, "parallel.tp: "),
        ([{"name": "a"}, {"name": "b", "model": "/absent"}], {}, "models[b].model: there is no folder /absent"),
        ([{}], {"gateway": {"enabled": False}}, "models: they need the gateway"),
        (
            [{"name": "a", "engine_args": "--api-key ${KEY}"}, {"name": "b"}],
            {},
            "models: a and b have different API keys",
        ),
    ],
)
def test_a_mistake_is_named_once(examined, models, top, problem):
    with pytest.raises(Refusal) as refusal:
        examined(*models, **top)
    (told,) = refusal.value.problems
    assert told.startswith(problem)


def test_an_entrys_key_without_models_is_refused():
    with pytest.raises(Refusal, match="start: this is for an entry of `models`"):
        bind({"model": "m", "start": "on_demand"}, {})


def test_a_change_names_its_model_and_leaves_the_others_revisions_and_numbers(examined):
    old = examined({"name": "gone"}, {"name": "same"}, {"name": "changed"})
    new = examined(
        {"name": "changed", "env": {"A": "1"}}, {"name": "same", "aliases": "x"}, {"name": "new"}, listen=9000
    )
    assert {change.key: change.live for change in changes(old, new)} == {
        "listen": True,
        "models[gone]": True,
        "models[same].aliases[0]": True,
        "models[changed].env.A": False,
        "models[new]": False,
    }
    assert (revision_of(old.entries[1]), old.entries[1].numbers) == (
        revision_of(new.entries[1]),
        new.entries[1].numbers,
    )


def test_an_entrys_secrets_are_the_deployments_too(examined):
    assert "a-secret-key" not in examined({"env": {"HF_TOKEN": "${KEY}"}}).secrets.scrub("with a-secret-key")
