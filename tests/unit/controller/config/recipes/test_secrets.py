"""The shell's secrets become references, and a closed endpoint stays closed."""

import json

import pytest

from tidegate.controller.config.loading import bind, parse_config
from tidegate.workers.engines import ENGINES

SECRET = "k3y-of-the-team"
COMPOSE = "services:\n  a:\n    image: lab/vllm\n    "
CLOSED = [
    "vllm serve m --api-key $TEAM",
    'sglang serve m --api-key="${TEAM:?}"',
    "export VLLM_API_KEY=$TEAM; vllm serve m",
    'K="${TEAM:-}"; vllm serve m ${K:+--api-key "$K"}',
    'if [ -n "$TEAM" ]; then A+=(--api-key "$TEAM"); fi; vllm serve m "${A[@]}"',
    '[ "${TEAM:-none}" = none ] || A="--api-key $TEAM"; vllm serve m $A',
    'vllm serve m --api-key "${TEAM:-$(cat keyfile)}"',
    'vllm serve m --api-key "${TEAM:-fallback}"',
    ': "${TEAM:=fallback}"; vllm serve m --api-key $TEAM',
    'start() { vllm serve m --api-key "$1"; }; start "$TEAM"',
    "docker run -e VLLM_API_KEY lab/vllm --model m",
    "docker run -e K=$TEAM lab/vllm bash -c 'vllm serve m --api-key $K'",
    ': "${VLLM_API_KEY:?}"; vllm serve m',
    'ssh gpu "VLLM_API_KEY=$TEAM vllm serve m"',
    COMPOSE + "command: [--model, m, --api-key, '${TEAM}']",
    COMPOSE + "command:\n      - --model=m\n      - --api-key\n      - ${TEAM:-fallback}",
    COMPOSE + "command: --model m\n    environment: [VLLM_API_KEY]",
    COMPOSE + "command: --model m\n    environment:\n      VLLM_API_KEY: ${TEAM:-}",
    "recipe_version: '2'\nmodel: m\ncontainer: i\ndefaults:\n  api_key: ${TEAM}",
    "model: m\nmax-model-len: 4096\napi-key: ${TEAM}",
    "[Service]\nPassEnvironment=VLLM_API_KEY\nExecStart=vllm serve m",
    "systemd-run -p MemoryMax=90% --setenv=VLLM_API_KEY=$TEAM vllm serve m",
    "recipe_version: '2'\nmodel: m\ncontainer: i\nenv:\n  VLLM_API_KEY: ${TEAM}",
]


def keys_of(document, **environment):
    config = parse_config(bind(document, environment))
    return ENGINES[config.engine].api_keys(config.engine_args, config.env)


@pytest.mark.parametrize("recipe", CLOSED)
@pytest.mark.parametrize("is_set", [True, False])
def test_a_key_of_the_shell_is_a_reference_whether_or_not_it_is_set(imported, recipe, is_set):
    shell = {"TEAM" if "TEAM" in recipe else "VLLM_API_KEY": SECRET}
    document = imported(recipe, **(shell if is_set else {}))
    assert SECRET not in json.dumps(document) + imported.notes
    assert keys_of(document, **shell) == (SECRET,)


def test_a_default_stays_with_its_reference(imported):
    document = imported('K=${TEAM_KEY:-fallback}; WANDB_TOKEN=${WANDB_TOKEN:-abcdef} vllm serve m --api-key "$K"')
    assert document["engine_args"] == ["--api-key", "${TEAM_KEY:-fallback}"]
    assert document["env"] == {"WANDB_TOKEN": "${WANDB_TOKEN:-abcdef}"}


def test_a_secret_of_the_shell_is_served_with_but_never_printed(imported):
    script = "docker run -e HF_TOKEN -e COPY=a-$HF_TOKEN lab/vllm --model m"
    document = imported(script, HF_TOKEN=SECRET)
    assert document["env"] == {"HF_TOKEN": "${HF_TOKEN}", "COPY": "a-${HF_TOKEN}"} and "export" in imported.notes
    assert parse_config(bind(document, {"HF_TOKEN": SECRET})).env == {"HF_TOKEN": SECRET, "COPY": f"a-{SECRET}"}
    assert SECRET not in imported.notes + imported.refusal(f"{script} -tp $HF_TOKEN", HF_TOKEN=SECRET)


def test_a_key_that_vllm_would_inherit_from_the_shell_is_referred_to(imported):
    assert imported("vllm serve m", VLLM_API_KEY=SECRET)["env"] == {"VLLM_API_KEY": "${VLLM_API_KEY}"}
    assert "env" not in imported("unset VLLM_API_KEY; vllm serve m", VLLM_API_KEY=SECRET)


def test_a_hub_token_that_is_not_set_is_not_asked_for(imported):
    assert "env" not in imported("docker run -e HF_TOKEN=$HF_TOKEN lab/vllm --model m")


def test_an_optional_key_is_left_out_where_the_shell_has_it_empty(imported):
    assert "engine_args" not in imported("vllm serve m ${TEAM:+--api-key $TEAM}", TEAM="")


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve m --api-key $(cat keyfile)",
        "export VLLM_API_KEY=$(< keyfile); vllm serve m",
        "VLLM_API_KEY=$1 vllm serve m",
        "read -s VLLM_API_KEY; export VLLM_API_KEY; vllm serve m",
        "env $(cat keys.env) vllm serve m",
        "export $(xargs < keys.env); vllm serve m",
        'eval "$(vault env)"; vllm serve m',
        "set -a; . /absent/keys.env; vllm serve m",
        "[ -f /absent/key ] && export VLLM_API_KEY=$(cat /absent/key); vllm serve m",
        "uv run --env-file keys.env vllm serve m",
        "srun --export=ALL,VLLM_API_KEY=abcd vllm serve m",
        "docker run -v /absent:/etc/llm lab/vllm bash -c '. /etc/llm/keys.env; vllm serve m'",
        "docker run --env-file /absent.env lab/vllm bash -c 'vllm serve m ${KEY:+--api-key $KEY}'",
        'printf -v K %s abcd; vllm serve m --api-key "$K"',
        "source <(sops -d keys.env); vllm serve m",
        'docker run -e "$(cat keys.env)" lab/vllm --model m',
        "docker run lab/vllm bash -c '[ -f /k ] && export VLLM_API_KEY=$(cat /k); vllm serve m'",
    ],
)
def test_a_key_that_cannot_be_known_is_refused(imported, script):
    assert "depends on" in imported.refusal(script)


def test_an_environments_hook_is_no_key(imported):
    assert imported('eval "$(conda shell.bash hook)"; vllm serve m')["model"] == "m"


@pytest.mark.parametrize("script", ["vllm serve m $MORE", "docker run --label t=$HUB_TOKEN lab/vllm --model m"])
def test_a_secret_that_no_reference_can_stand_for_is_refused_and_not_shown(imported, script):
    refusal = imported.refusal(script, MORE=f"--api-key {SECRET}", HUB_TOKEN=SECRET)
    assert "secret" in refusal and SECRET not in refusal


def test_a_variable_that_is_only_named_like_a_secret_still_decides(imported):
    script = "MODEL_KEY=${MODEL_KEY:-small}; case $MODEL_KEY in small) M=a;; large) M=b;; esac; vllm serve $M"
    assert (imported(script)["model"], imported(script, MODEL_KEY="large")["model"]) == ("a", "b")


def test_literal_text_is_never_taken_for_a_reference(imported):
    config = parse_config(bind(imported("A='${B}' vllm serve m --x '${C:-d}' '$${'"), {"B": "b"}))
    assert (config.env, config.engine_args) == ({"A": "${B}"}, ["--x", "${C:-d}", "$${"])


@pytest.mark.parametrize(
    "script",
    [
        "cat > c.yaml <<END\napi-key: $TEAM\nEND\nvllm serve m --config c.yaml",
        'vllm serve m --api-key "$SITE-$TEAM"',
        'sglang serve m --api "$TEAM"',
        'start() { sglang serve m --admin-api-key "$1"; }; start "$TEAM"',
        r'vllm serve m --kv-transfer-config "{\"password\": \"$TEAM\"}"',
        'OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer $TEAM" vllm serve m',
        "https_proxy=http://op:$TEAM@proxy:3128 vllm serve m",
    ],
)
def test_a_variable_that_ends_up_in_a_secret_is_a_reference_whatever_its_name(imported, script):
    printed = json.dumps(imported(script, TEAM=SECRET, SITE="west"))
    assert "${TEAM}" in printed and SECRET not in printed + imported.notes


def test_a_written_key_that_only_resembles_a_variable_stays(imported):
    document = imported("vllm serve $MODEL --api-key for-tide", MODEL="tide")
    assert (document["model"], document["engine_args"]) == ("tide", ["--api-key", "for-tide"])


@pytest.mark.parametrize(
    ("script", "listed"),
    [
        ("vllm serve m --api-key $KEYS", f"{SECRET} other"),
        ('IFS=, read -ra K <<< "$KEYS"; vllm serve m --api-key "${K[@]}"', f"{SECRET},other"),
    ],
)
def test_several_keys_in_one_variable_are_never_made_one_key(imported, script, listed):
    refusal = imported.refusal(script, KEYS=listed)
    assert "a variable of its own" in refusal and SECRET not in refusal


@pytest.mark.parametrize(
    "change",
    [
        "echo 'api-key: key-1234' >> c.yaml",
        "echo 'api-key: key-1234' | tee -a c.yaml",
        "cat >> c.yaml <<< 'api-key: key-1234'",
        "sed -i '$a api-key: key-1234' c.yaml",
        "envsubst < template.yaml > c.yaml",
    ],
)
def test_a_file_of_flags_that_the_script_changes_is_not_read_as_it_was(imported, change):
    imported.beside("c.yaml", "seed: 1")
    assert "line 1: the script changes" in imported.refusal(f"{change}\nvllm serve m --config c.yaml")
    assert imported("vllm serve m --config c.yaml > log")["engine_args"] == ["--seed", "1"]


def test_an_open_vllm_is_refused_if_a_script_in_its_image_may_give_it_a_key(imported):
    launch = "docker run --entrypoint bash lab/vllm -c 'source /opt/env.sh && vllm serve m {}'"
    assert "/opt/env.sh, which is not on this machine" in imported.refusal(launch.format(""))
    assert imported(launch.format("--api-key key-1234")) and "/opt/env.sh is not read" in imported.notes
