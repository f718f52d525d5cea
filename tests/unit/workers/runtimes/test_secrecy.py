"""Secrets among an engine's settings."""

from tidegate.workers.runtimes.secrecy import Secrets


def test_secrets_are_known_by_their_names():
    env = {"HF_TOKEN": "hf_abcdef", "AWS_SECRET_ACCESS_KEY": 'a"b\\cdef', "https_proxy": "http://me:pass1234@proxy"}
    env |= {"DSV41_PREFILL_EMPTY_CACHE_TOKENS": "8192", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "true", "KEYBOARD": "qwerty"}
    env |= {"PGPASSWORD": "pg-word", "GIT_URL": "https://ghp_abc@host/repo"}
    flags = ["--api-key", "sk-one", "sk-two", "--tokenizer", "/words", "--hf_token=hf_other", "--max-tokens", "sizes"]
    secrets = Secrets.among(env, flags)
    assert secrets.values == {
        "hf_abcdef",
        'a"b\\cdef',
        "pass1234",
        "sk-one",
        "sk-two",
        "hf_other",
        "pg-word",
        "ghp_abc",
    }
    assert "cdef" not in secrets.scrub(f"{env} {flags}") and "/words" in secrets.scrub(str(flags))


def test_the_secrets_that_shell_commands_spell_out():
    commands = ["HF_TOKEN='one two' hf get --token three && pip install https://u:four@h/x", "x --token $TOKEN A=five"]
    assert Secrets.in_commands(commands).values == {"one two", "three", "four"}
