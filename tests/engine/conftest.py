import os

import pytest

from tests.support.models import make_llama
from tidegate.workers.engines import ENGINES, environments


@pytest.fixture(scope="session")
def sglang_python():
    return str(environments.find_python(ENGINES["sglang"], "cpu", None, os.environ))


@pytest.fixture(scope="session")
def tiny_llama(sglang_python, tmp_path_factory):
    return make_llama(sglang_python, tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def chat_llama(sglang_python, tmp_path_factory):
    return make_llama(sglang_python, tmp_path_factory.mktemp("chat-llama"), "chat")
