import json

import pytest

from tests.support.leases import Machine

LLAMA = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def model_folder(tmp_path):
    """`model`, beside the config that a test writes."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(LLAMA))
    return tmp_path / "model"


@pytest.fixture
def machine(model_folder):
    with Machine(model_folder) as machine:
        yield machine


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory, monkeypatch):
    """No test finds, or changes, the leases and services of the user who runs it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
