import json

import pytest
import yaml

from tests.support.samples import SAMPLES, launch_spec
from tidegate.controller.config.loading import load_config, parse_config
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES

PLAIN = "model: ./model\nmax_context_tokens: 128k\nmemory:\n  floor: 3GiB\n"

TWO_NODES = "parallel: {tp: 2, nodes: 2}\n"


@pytest.fixture
def write(tmp_path):
    def to_file(content):
        path = tmp_path / "tidegate.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return to_file


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        f"---\n{PLAIN}...\n---\n",
        json.dumps(yaml.safe_load(PLAIN), indent="\t"),
        '\ufeff{"model": "./model", "max_context_tokens": 131072, "memory": {"floor": "3g",},}',
        PLAIN + "env:\nadapters:\nprefill:\npython: null\n",
        "model: ./model\nmax_context_tokens: 128k\nmemory:\n  <<: {floor: 1g}\n  floor: 3GiB\n",
    ],
)
def test_the_way_a_file_is_saved_does_not_change_its_meaning(write, content):
    assert load_config(Source(write(content)))[0] == load_config(Source(write(PLAIN)))[0]


def test_the_stored_version_1_config_opens_whole():
    config, *_ = load_config(Source(str(SAMPLES / "config-v1.yaml")))
    assert (config.deployment_name, config.layout.tp, config.max_context_tokens) == ("chat", 4, 131072)
    assert (config.memory.floor, config.memory.limit, config.memory.kv) == (4 << 30, 100 * 10**9, KvPin(bytes=12 << 30))
    assert config.placement[1].env == {"NCCL_SOCKET_IFNAME": "enp1s0"}
    assert (config.prefill.max_logits_bytes, config.admin.tls.key_file) == (512 << 20, "key.pem")


def test_the_stored_config_with_the_keys_of_release_0_2_opens_whole():
    config, *_ = load_config(Source(str(SAMPLES / "config-v1-release-0.2.yaml")))
    assert config.parallel.model_dump() == {"tp": 2, "dcp": 1, "pp": 2, "dp": 2, "nodes": 2, "check": False}
    assert config.container.model_dump(exclude_unset=True) == {
        "image": "example/vllm:1",
        "runtime": "podman",
        "args": ["--shm-size=8g"],
    }
    assert [*config.gateway.model_dump(exclude_unset=True).values()] == [True, 90, 8 << 20, 64, 128 << 20]
    assert (config.memory.mode, config.memory.keep_weights) == ("guard", False)
    assert (config.prefill.max_chunk_tokens, config.drain_timeout_s) == (None, 45)


def test_the_fingerprints_that_stored_reports_and_lessons_go_by_do_not_change(write, model_folder):
    """The first two are those of release 0.1, whose default chunk was 2,048 on a GPU too."""
    model_folder.rename(model_folder.with_name("m"))
    default = examine(Source(write("model: ./m\nengine: vllm\n")))
    assert default.fingerprint("cpu", "1") == "627389d01c3f9e7f"
    stated = examine(Source(write("model: ./m\nengine: vllm\nprefill: {max_chunk_tokens: 2048}")))
    assert stated.fingerprint("cuda", "1") == "78097e03bb458593"
    assert (default.fingerprint("cuda", "1"), default.memory_fingerprint("cuda")) == (
        "43c060d1a40e48d8",
        "96997ebb497a0275",
    )


def test_the_http_servers_flags_change_the_name_of_the_lessons_alone(write, model_folder):
    def fingerprints(flags):
        resolved = examine(Source(write(f"model: ./m\nengine: vllm\nengine_args: [{flags}]")))
        return (
            resolved.fingerprint("cuda", "1"),
            resolved.ranks_fingerprint("cuda"),
            resolved.memory_fingerprint("cuda"),
        )

    model_folder.rename(model_folder.with_name("m"))
    plain, parsing = fingerprints("--dtype=half"), fingerprints("--tool-call-parser, hermes, --dtype=half")
    assert plain[:2] == parsing[:2] and plain[2] != parsing[2] == "37b88b752fc3e214"
    assert set(plain).isdisjoint(fingerprints("--dtype=float"))


def test_values_reach_the_engine_as_they_were_typed(write):
    config, *_ = load_config(
        Source(write("model: m\nname: no\nenv: {A: 1.10, B: 0755, C: off, D: ''}\nengine_args: [--x, 1e-5]"))
    )
    assert (config.name, config.engine_args) == ("no", ["--x", "1e-5"])
    assert config.env == {"A": "1.10", "B": "0755", "C": "off", "D": ""}


@pytest.mark.parametrize(
    "typed",
    ["""--a 1 --b '{"k":"v w"}'""", """\n- --a 1\n- '--b {"k":"v w"}'""", """[--a, 1, --b, '{"k":"v w"}']"""],
)
def test_engine_args_may_be_a_line_pairs_or_words(write, typed):
    assert load_config(Source(write(f"model: m\nengine_args: {typed}")))[0].engine_args == [
        "--a",
        "1",
        "--b",
        '{"k":"v w"}',
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN + "model: other\n", "duplicate key 'model', on lines 1 and 5"),
        ('{"model": "a", "memory": {"floor": "1g", "floor": "2g"}}', "duplicate key 'floor'"),
        (PLAIN + "  flor: 1g\n", "memory.flor: unknown key; did you mean floor?"),
        (PLAIN + "tp: 2\n", "tp: unknown key; put tp under parallel"),
        (PLAIN + "adapters: [{file: a.py, modul: x}]\n", "adapters[0].modul: unknown key; did you mean module?"),
        (PLAIN + "engine: sglan\n", "engine: 'sglan' is not known; did you mean sglang?"),
        (PLAIN + "parallel: {tp: 0}\n", "parallel.tp: it should be greater than or equal to 1"),
        ('{"model": "a", "parallel": {"tp": true}}', "parallel.tp: it must be a whole number"),
        (PLAIN + "  limit: 2g\n", "a floor of 3.00 GiB leaves nothing of a limit of 2.00 GiB"),
        (
            PLAIN + "prefill: {min_chunk_tokens: 4k, max_chunk_tokens: 2k}\n",
            "min_chunk_tokens 4096 is above max_chunk_tokens 2048",
        ),
        (PLAIN + "env: {A: }\n", "env.A: it has no value"),
        (PLAIN + "version: 2\n", "reads config version 1, not 2"),
        (PLAIN + "---\n" + PLAIN, "line 6 starts a second document"),
        (PLAIN + "\tlimit: 8g\n", "indent with spaces"),
        ("name: x\n", "model: this key is required"),
        ("", "a config is a mapping"),
        ("model: !!python/name:os.system x", "means nothing here"),
        ("model: &a [*a]", "refers to itself"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)), "limit of 5,000"),
        (b"model: caf\xe9\n", "line 1 is not UTF-8"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="oversized"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(write, content, message):
    with pytest.raises(Refusal) as refusal:
        load_config(Source(write(content)))
    assert message in str(refusal.value)


def test_paths_start_from_the_config_file(write, model_folder, tmp_path, monkeypatch):
    (tmp_path / "patch.py").write_text("def install(module): pass")
    (tmp_path / "env/bin").mkdir(parents=True)
    (tmp_path / "env/bin/python").symlink_to("/bin/sh")
    path = write("model: model\npython: ./env/bin/python\nstate_dir: state\nadapters: [{file: patch.py, module: json}]")
    monkeypatch.chdir("/")
    resolved = examine(Source(path)).require_sound()
    assert (resolved.model.source, resolved.state_folder) == (str(model_folder), tmp_path / "state/model")
    assert resolved.python == str(tmp_path / "env/bin/python")
    assert resolved.adapters[0].source == b"def install(module): pass"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("engine_args: [--tp, 2]", "--tp clashes with Tidegate: set `parallel.tp`"),
        ("engine_args: [--mem-fraction-static=0.9]", "set `memory.fraction`"),
        ("engine_args: [--chunked_prefill_size, 8]", "set `prefill.max_chunk_tokens`"),
        ("parallel: {tp: 4, dp: 2}\nengine_args: [--dwdp-size, 4]", "ask for 4 attention groups"),
        ("engine: vllm\nengine_args: [--device-memory-utilization=0.8]", "set `memory.fraction`"),
        ("engine: vllm\nengine_args: [--max-num-scheduled-tokens=512]", "set `prefill.max_chunk_tokens`"),
        ("engine: vllm\nengine_args: [--scheduler-cls=mine.Scheduler]", "--scheduler-cls clashes"),
        ("engine: vllm\nengine_args: [--grpc]", "--grpc clashes"),
        ("engine: vllm\nengine_args: [--data_parallel_size_local=2]", "--data-parallel-size-local clashes"),
        ("engine: vllm\nengine_args: [-dpl, 2]", "-dpl clashes"),
        ("engine_args: |\n  --trust-remote-code \\\n  --tensor-parallel-size 4", "set `parallel.tp`"),
        ("engine_args: --trust-remote-code \\\n  --tensor-parallel-size 4", "set `parallel.tp`"),
        ("engine: vllm\nengine_args: vllm serve model --enforce-eager", "`tidegate import` turns a whole command"),
        ("engine_args: --pp-size 2", "set `parallel.pp`"),
        ("engine_args: --data-parallel-size 2", "set `parallel.dp`"),
        (f"{TWO_NODES}engine: vllm\nenv: {{VLLM_HOST_IP: 192.0.2.1}}", "its own in placement[].env"),
        (
            f"{TWO_NODES}env: {{SGLANG_HOST_IP: 127.0.0.1}}\nplacement: [{{address: a}}, {{address: b}}]",
            "SGLANG_HOST_IP would give every node the same address",
        ),
        ("env: {SGLANG_ENABLE_POST_CAPTURE_KV_SIZING: 1}", "clashes with Tidegate"),
        ("env: {SGLANG_RUST_SERVER: 1}", "SGLANG_RUST_SERVER clashes with Tidegate"),
        ("engine: vllm\nenv: {VLLM_USE_RUST_FRONTEND: 1, VLLM_API_KEY: sk-team}", "clashes with an API key"),
        ("placement: [{}, {}]", "it lists 2 nodes, and parallel.nodes is 1"),
        ("listen: 9400", "listen and metrics.listen are both 127.0.0.1:9400"),
        ("adapters: [{file: gone.py, module: json}]", "gone.py: No such file"),
        ("adapters: [{file: model/config.json, module: json}]", "defines no install(module)"),
        ("python: ./gone/python", "is not an executable file"),
        ("python: gone/bin/python", "is not an executable file"),
        ("max_context_tokens: 256k", "262,144 is more than the model's 131,072"),
    ],
)
def test_what_cannot_work_is_found_before_anything_starts(write, model_folder, line, message):
    (problem,) = examine(Source(write(f"model: model\n{line}"))).problems
    assert message in problem


@pytest.mark.parametrize(
    "lines",
    [
        "engine: vllm\nengine_args: --pipeline-parallel-size 1 -dp=1 --distributed-executor-backend mp",
        f"{TWO_NODES}engine_args: --tp 2 --nnodes=2 --pp_size 1",
        f"{TWO_NODES}env: {{SGLANG_HOST_IP: 127.0.0.1}}",
        f"{TWO_NODES}env: {{SGLANG_HOST_IP: ''}}",
        f"{TWO_NODES}env: {{SGLANG_HOST_IP: 127.0.0.1}}\nplacement: [{{address: localhost}}, {{address: 127.0.0.1}}]",
        f"{TWO_NODES}env: {{SGLANG_HOST_IP: 192.0.2.1}}\nplacement: [{{}}, {{env: {{SGLANG_HOST_IP: 192.0.2.2}}}}]",
    ],
)
def test_what_agrees_with_the_config_is_accepted(write, model_folder, lines):
    assert examine(Source(write(f"model: model\n{lines}"))).problems == ()


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("--a \\\r\n--b x\\\ny", ["--a", "--b", "xy"]),
        ("--a 'x\\\ny' \"it's\\\n one\"", ["--a", "x\\\ny", "it's one"]),
        ("--a x\\\\\n--b \\ y", ["--a", "x\\", "--b", " y"]),
        (["--a 1 \\\n --b"], ["--a", "1", "--b"]),
    ],
)
def test_a_backslash_joins_lines_as_in_a_shell(typed, words):
    assert parse_config({"model": "m", "engine_args": typed}).engine_args == words


@pytest.mark.parametrize(
    ("prefill", "device", "tokens"),
    [({}, "cuda", None), ({"max_chunk_tokens": "auto"}, "cpu", 2048), ({"max_chunk_tokens": "4k"}, "cuda", 4096)],
)
def test_an_auto_chunk_is_left_to_the_engine_on_a_gpu(prefill, device, tokens):
    assert parse_config({"model": "m", "prefill": prefill}).launch_chunk_tokens(device) == tokens
    for engine, flag in (("vllm", "--max-num-batched-tokens"), ("sglang", "--chunked-prefill-size")):
        arguments = ENGINES[engine].arguments(launch_spec(device=device, max_chunk_tokens=tokens))
        assert [word for word in arguments if word.startswith(flag)] == [f"{flag}={tokens}"] * bool(tokens)


ALIASED = "a0: &a0 {0}\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(6))
ENORMOUS = {
    "aliases of long text": (ALIASED.format("x" * 50_000), "with its aliases written out, it is larger than"),
    "aliases in engine_args": (f"env: {{A: &a {'x' * 99_000}}}\nengine_args: [*a, *a]", "limit of 131,072 characters"),
    "keys": ("".join(f"k{n}: 1\n" for n in range(90_000)), "limit of 5,000 values"),
    "keys in JSON": (json.dumps({f"k{n}": 1 for n in range(70_000)}), "limit of 5,000 values"),
    "unknown keys": ("".join(f"k{n}: 1\n" for n in range(1000)), "and 971 more problems"),
    "brackets": ("model: " + "[" * 500_000, "nested too deeply"),
    "one long argument": (f"engine_args: --a {'x' * 200_000}", "limit of 131,072 characters"),
    "many arguments": (f"engine_args: {'--a ' * 20_000}", "limit of 1,000 words"),
    "a long path": (f"state_dir: {'x' * 5000}", "limit of 4,095 characters"),
}


@pytest.mark.parametrize("name", ENORMOUS)
def test_an_enormous_config_is_refused_at_a_stated_limit_in_few_words(write, name):
    with pytest.raises(Refusal) as refusal:
        load_config(Source(write(ENORMOUS[name][0])))
    assert ENORMOUS[name][1] in str(refusal.value) and len(str(refusal.value)) < 20_000


@pytest.mark.parametrize("text", ["a\ud800b", "a\udce9b", "x" * 5000, "x" * 300, "d/" * 2000, "~" + "x" * 300])
def test_no_text_in_a_path_is_more_than_a_refusal(write, model_folder, text):
    for keys in (
        {"adapters": [{"file": text, "module": "m"}]},
        {"admin": {"token_file": text}},
        {"admin": {"tls": {"cert_file": text, "key_file": text}}},
        {"python": f"./{text}"},
        {"model": f"./{text}"},
    ):
        with pytest.raises(Refusal):
            examine(Source(write(json.dumps({"model": "model", **keys})))).require_sound()
    for name in () if "\ud800" in text else (f"./{text}", f"{text}.yaml"):  # no command line can hold that one
        with pytest.raises(Refusal):
            examine(Source(name))


@pytest.mark.parametrize("flags", ["--hf_overrides '{}'", "--hf-overrides.rope_theta=9", "--rope-scaling '{}'"])
def test_any_spelling_of_an_override_may_lengthen_the_context(write, model_folder, flags):
    assert not examine(
        Source(write(f"model: model\nengine: vllm\nmax_context_tokens: 256k\nengine_args: {flags}"))
    ).problems
