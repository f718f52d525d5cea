"""Models for the tests."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.serve import IN_ENGINE

CHAT_MODEL = os.environ.get("TIDEGATE_CHAT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


def make_llama(python, folder, size="tiny"):
    if not Path(folder, "tokenizer.json").exists():
        subprocess.run([python, IN_ENGINE / "tiny_llama.py", "make", folder, size], check=True)
    return str(folder)


def greedy_by_transformers(python, folder, prompt, count):
    command = [python, IN_ENGINE / "tiny_llama.py", "greedy", folder, str(count)]
    return json.loads(subprocess.run(command, input=json.dumps(prompt), stdout=-1, text=True, check=True).stdout)
