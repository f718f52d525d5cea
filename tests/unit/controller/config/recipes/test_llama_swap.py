"""Configs of llama-swap."""

import pytest

CONFIG = """\
# yaml-language-server: $schema=config-schema.json
healthCheckTimeout: 500
globalTTL: 900
macros:
  context: 4096
  "vllm": >
    /opt/venv/bin/vllm serve --port ${PORT}
    --max-model-len ${context}
  models_dir: "${env.HOME}/models"
models:
  "qwen3:32b":
    macros: {context: 32768}
    cmd: |
      # ${unused} is no macro
      ${vllm} ${models_dir}/qwen \\
        --tensor-parallel-size 2
        --default-chat-template-kwargs '{"enable_thinking": false}'
    env: ["CUDA_VISIBLE_DEVICES=0,1", "HF_TOKEN=${env.HF_TOKEN}"]
    aliases: [gpt-4o, {id: coder}]
    ttl: 60
    filters: {stripParams: temperature}
  gguf:
    cmd: llama-server --port ${PORT} -m small.gguf
  embed:
    proxy: http://127.0.0.1:${PORT}
    cmd: >
      docker run --init --rm --name ${MODEL_ID} --gpus all -p ${PORT}:8000
      -v /srv/models:/models vllm/vllm-openai:v0.35.0 --model /models/embed --served-model-name ${MODEL_ID}
    cmdStop: docker stop ${MODEL_ID}
    ttl: 0
  chat:
    cmd: python3 -m sglang.launch_server --model-path org/chat --port 9999
groups:
  forever: {persistent: true, swap: false, members: [embed]}
hooks:
  on_startup: {preload: [embed, chat]}
"""


@pytest.mark.parametrize("saved", [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n")], ids=["unix", "windows"])
def test_each_command_becomes_an_entry(imported, saved):
    config = imported(saved, HF_TOKEN="hf_0123456789abcdef")
    qwen, embed, chat = config.pop("models")
    assert config == {"listen": "127.0.0.1:8080"}
    assert qwen == {
        "name": "qwen3:32b",
        "engine": "vllm",
        "model": "/home/op/models/qwen",
        "python": "/opt/venv/bin/python",
        "parallel": {"tp": 2},
        "max_context_tokens": 32768,
        "engine_args": ["--default-chat-template-kwargs", '{"enable_thinking": false}'],
        "env": {"CUDA_VISIBLE_DEVICES": "0,1", "HF_TOKEN": "${HF_TOKEN}"},
        "aliases": ["gpt-4o", "coder"],
        "start": "on_demand",
        "idle_stop_s": 60,
    }
    assert embed["container"]["image"] == "vllm/vllm-openai:v0.35.0" and "start" not in embed
    assert embed["engine_args"] == ["--served-model-name", "embed"]
    assert (chat["engine"], chat["start"], chat["idle_stop_s"]) == ("sglang", "on_demand", 900)
    for note in ("so they are left out: gguf", "qwen3:32b: `filters` is left out", "their first request: chat"):
        assert note in imported.notes
    assert "hf_0123" not in imported.notes and "--host" not in imported.notes


@pytest.mark.parametrize(("name", "is_noted"), [("org/m", False), ("served", False), ("sql", True)])
def test_a_name_for_the_engine_is_noted_if_it_may_choose_other_weights(imported, name, is_noted):
    command = "vllm serve org/m --served-model-name served --enable-lora --lora-modules sql=/loras/sql"
    imported(f"models:\n  a: {{cmd: {command}, useModelName: {name}}}")
    assert ("`useModelName` is left out" in imported.notes) == is_noted


def test_its_keys_are_neither_dropped_nor_shown(imported):
    config = imported("apiKeys: [sk-0123456789]\nmodels:\n  a: {cmd: 'vllm serve org/m --port ${PORT}'}")
    assert config["gateway"] == {"api_keys_file": "keys.yaml"} and "sk-0123" not in f"{config}{imported.notes}"


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        ("cmd: llama-server -m a.gguf", "line 2: no model of this llama-swap config starts vLLM or SGLang"),
        ("cmd: vllm serve ${absent}", "models.a: line 4: there is no macro absent"),
        ("cmd: vllm serve ${loop}", "there is no macro loop, or it refers to itself"),
        ("cmd: vllm serve ${env.UNSET}", "$UNSET, which is not set"),
        ("cmd: vllm serve 'm", "cmd: no closing quotation"),
        ("{cmd: vllm serve m, ttl: 5m}", "line 4: a ttl is a whole number of seconds"),
    ],
)
def test_a_mistake_is_named(imported, model, problem):
    assert problem in imported.refusal(f"macros: {{loop: '${{loop}}'}}\nmodels:\n  a:\n    {model}")
