"""A launch as it is pasted from a terminal or a page."""

import pytest

from tidegate.controller.config.loading import load_config
from tidegate.controller.config.source import Source

SECRET = "open-sesame"
EXPORT, LAUNCH = f"export VLLM_API_KEY={SECRET}", "vllm serve org/m -tp 2"
COMPOSE = f"services:\n  a:\n    image: i\n    environment: [VLLM_API_KEY={SECRET}]\n    command: {LAUNCH}"


@pytest.mark.parametrize(
    "pasted",
    [
        f"$ {EXPORT}\n$ {LAUNCH}",
        f"(venv) op@gpu-1:~/llm$ {EXPORT}\n(venv) op@gpu-1:~/llm$ vllm serve org/m \\\n> -tp 2",
        f"bash-5.2$ {EXPORT}\nop@laptop llm % {LAUNCH}",
        f"\x1b[1;32mop@gpu\x1b[0m:~$ {EXPORT}\n{LAUNCH}",
        f"[op@gpu llm]$ {EXPORT}\nroot@gpu:/# {LAUNCH}",
        f"{EXPORT}\n{LAUNCH}".replace(" ", "\xa0"),
        f"> {EXPORT}\n> {LAUNCH}",
        f"> Run:\n>\n> ```bash\n> {EXPORT}\n> {LAUNCH}\n> ```",
        f"```bash\n{EXPORT}\n```\nThen:\n```shellscript\n{LAUNCH}\n```",
        f"\u200e{EXPORT}\n{LAUNCH}".replace("-tp", "\xad-tp"),
        f"```bash \n{EXPORT}\n{LAUNCH}\n``` ",
        f"Note: it's:\n\n1. The key:\n   ```sh\n   {EXPORT}\n   ```\n2. Then (as root):\n~~~\n{LAUNCH}\n~~~\nDone!",
        f"Run:\n``` console title=\"a\"\n$ {EXPORT}\n$ {LAUNCH}\n```\n```python\nprint('vllm')\n```",
        f"Save this:\n```yaml\n{COMPOSE}\n```\nThen:\n```sh\ndocker compose up\n```",
        f"```ini\n[Service]\nEnvironment=VLLM_API_KEY={SECRET}\nExecStart={LAUNCH}\n```",
    ],
)
def test_prompts_fences_and_prose_lose_nothing(tmp_path, pasted):
    (file := tmp_path / "pasted").write_text(pasted)
    notes = []
    config, _, _ = load_config(Source(str(file)), notes.append)
    assert (config.model, config.parallel.tp, config.env) == ("org/m", 2, {"VLLM_API_KEY": SECRET})
    assert SECRET not in "".join(notes)


@pytest.mark.parametrize(
    ("line", "character"),
    [
        (f"vllm serve m --served-model-name a \u2014api-key {SECRET}", "\u2014"),
        (f"vllm serve m --served-model-name a \u2013 api-key {SECRET}", "\u2013"),
        (f"vllm serve m --served-model-name a \uff0d\uff0dapi-key {SECRET}", "\uff0d"),
        (f"vllm serve m; \u2014api-key {SECRET}", "\u2014"),
        (f"vllm serve m --api-key \xab{SECRET}\xbb", "\xab"),
        (f"vllm serve m -\u2013api-key {SECRET}", "\u2013"),
        (f"vllm serve m --api-key \u201c{SECRET}\u201d", "\u201c"),
        (f"VLLM_API_KEY=\u2018{SECRET}\u2019 vllm serve m", "\u2018"),
        ("vllm serve m --j '{\u201ca\u201d: 1}'", "\u201c"),
        ("docker run \u2013gpus all lab/vllm --model m", "\u2013"),
        (f"services: {{a: {{image: vllm, command: --model m \u2014api-key {SECRET}}}}}", "\u2014"),
    ],
)
def test_a_long_dash_or_a_curly_quote_is_refused_with_its_line(imported, line, character):
    refusal = imported.refusal(f"\n{line}")
    assert refusal.startswith(f"line 2: {character} (") and SECRET not in refusal


@pytest.mark.parametrize("pasted", [f"First `{EXPORT}`.\n```\n{LAUNCH}\n```", f"\u279c ~ {EXPORT}\n{LAUNCH}"])
def test_a_key_that_pasting_would_lose_is_refused(imported, pasted):
    refusal = imported.refusal(pasted)
    assert refusal.startswith("line 1: ") and SECRET not in refusal


def test_typeset_text_that_is_meant_stays(imported):
    text = "it\u2019s fine \u2014 say \u201chi\u201d"
    assert imported(f"echo \u201cgo\u201d # \u2014x\nvllm serve m --x '{text}'")["engine_args"] == ["--x", text]


@pytest.mark.parametrize(
    "form",
    [
        "set -gx NAME VALUE",
        "setenv NAME VALUE",
        "set NAME=VALUE",
        '$env:NAME="VALUE"',
        "NAME = VALUE",
        "export NAME = VALUE",
    ],
)
def test_a_variable_that_is_set_as_bash_would_not_is_refused(imported, form):
    refusal = imported.refusal(f"{form.replace('NAME', 'VLLM_API_KEY').replace('VALUE', SECRET)}\n{LAUNCH}")
    assert refusal.startswith("line 1: this sets no variable") and SECRET not in refusal
