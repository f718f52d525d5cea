"""Which flags and variables become keys."""

import pytest

from tidegate.controller.config.loading import parse_config
from tidegate.workers.engines import ENGINES


@pytest.mark.parametrize(
    ("command", "tokens"),
    [
        ("vllm serve m --max-model-len 128k", 128_000),
        ("vllm serve m --max-model-len 128K", 131_072),
        ("vllm serve m --max_model_len=25.6k", 25_600),
        ("vllm serve m --max-model-len -1", None),
        ("vllm serve m --max-model-len auto", None),
        ("sglang serve --model-path m --context-len 1M", 1_000_000),
        ("sglang serve m --context-length 128Ki", 131_072),
    ],
)
def test_a_number_means_what_it_does_to_that_engine(imported, command, tokens):
    assert parse_config(imported(command)).max_context_tokens == tokens


def test_vllms_flags_become_keys_and_the_rest_stay_word_for_word(imported):
    config = imported("""\
        VLLM_SPARSE_INDEXER_MAX_LOGITS_MB=64 VLLM_ENABLE_STARTUP_PLAN=1 A= vllm serve --trust-remote-code org/m \\
          -tp 2 --tensor_parallel=4 -dcp 2 -pp 2 -dp=2 --host :: --port 9000 --kv-cache-memory 2G \\
          --max-num-batched-tokens 2k --gpu-memory-util 0.9 --distributed-executor-backend ray \\
          --seed -1 --served_model_name a b -O3 -cc.mode=3 --x 1 --x 2""")
    assert config == {
        "engine": "vllm",
        "model": "org/m",
        "parallel": {"tp": 4, "dcp": 2, "pp": 2, "dp": 2},
        "listen": "[::]:9000",
        "memory": {"kv": 2 << 30},
        "prefill": {"max_chunk_tokens": 2000, "max_logits_bytes": 64 << 20},
        "engine_args": [
            *("--trust-remote-code", "--seed", "-1", "--served_model_name", "a", "b"),
            *("-O3", "-cc.mode=3", "--x", "1", "--x", "2"),
        ],
        "env": {"A": ""},
    }
    for message in (
        "--gpu-memory-util is dropped",
        "STARTUP_PLAN is dropped",
        "given twice",
        "number of nodes to Ray",
    ):
        assert message in imported.notes


def test_sglangs_flags_become_keys_but_for_attention_dp(imported):
    config = imported(
        "sglang serve --model-type llm --model m --tp 8 --dp 4 --enable-dp-attention --ep 8 --device cuda "
        "--max-total-tokens 1M --chunked-prefill-size -1 --admin-api-key open-sesame"
    )
    assert config == {
        "engine": "sglang",
        "model": "m",
        "device": "cuda",
        "parallel": {"tp": 8, "dp": 4},
        "listen": "127.0.0.1:30000",
        "memory": {"kv": "1000000 tokens"},
        "engine_args": ["--enable-dp-attention", "--ep", "8"],
        "env": {"SGLANG_ADMIN_API_KEY": "open-sesame"},
    }
    assert "open-sesame" not in imported.notes


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_every_flag_that_tidegate_owns_is_taken_out_with_a_note(imported, engine):
    switches = ("--headless", "--grpc", "--no-", "--use-", "--enable-", "-lb", "-dph", "-dpe", "-dpm")
    values = {"--device": "cpu", "--host": "localhost", "--max-model-len": "99", "--context-length": "99"}
    flags = set(" ".join([*engine.reserved_flags, *engine.sizing_flags]).split()) - {"--config"}
    given = [
        flag
        if any(switch in flag for switch in switches)
        else f"{flag} {values.get(flag, '9M' if 'bytes' in flag else 1)}"
        for flag in sorted(flags)
    ]
    assert "engine_args" not in imported(f"{engine.name} serve {' '.join(given)}")
    assert [flag for flag in flags if f"{flag} is" not in imported.notes] == []


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m -pp 2 --gpu_memory_utilization=.35",
        "sglang serve m --mem-fraction-static 0.35",
        "model: m\ngpu-memory-utilization: 0.35",
    ],
)
def test_a_memory_fraction_is_kept(imported, command):
    config = imported(command)
    assert config["memory"] == {"fraction": 0.35} and "engine_args" not in config


def test_certificate_flags_become_the_gateways_with_the_hosts_paths(imported):
    flags = "--host 0.0.0.0 --ssl-keyfile /tls/k.pem --ssl-certfile /tls/c.pem --ssl-cert-reqs 0"
    config = imported(f"docker run --net host -v /etc/llm:/tls:ro lab/vllm --model m {flags}")
    assert config["gateway"] == {"tls": {"cert_file": "/etc/llm/c.pem", "key_file": "/etc/llm/k.pem"}}
    assert config["listen"] == "0.0.0.0:8000" and "engine_args" not in config
    both = imported("cd /srv; sglang serve m --ssl-certfile both.pem")
    assert both["gateway"]["tls"] == {"cert_file": "/srv/both.pem", "key_file": "/srv/both.pem"}
    from_shell = imported("vllm serve m --ssl-certfile c --ssl-keyfile ${TLS_KEY:-/k}", TLS_KEY="/etc/k.pem")
    assert from_shell["gateway"]["tls"]["key_file"] == "/etc/k.pem"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("vllm serve m --ssl-certfile c --ssl-ca-certs ca --ssl-cert-reqs 2", "does not ask clients for certificates"),
        ("sglang serve m --ssl-certfile c --ssl-keyfile-password open-sesame", "no encrypted key"),
        ("vllm serve m --ssl-keyfile k", "needs --ssl-certfile"),
        ("docker run lab/vllm --model m --ssl-certfile /c.pem", "/c.pem is only in the container"),
    ],
)
def test_tls_that_cannot_be_honoured_is_refused(imported, command, reason):
    refusal = imported.refusal(command)
    assert reason in refusal and "open-sesame" not in refusal


def test_a_file_that_a_flag_names_is_found_from_the_recipes_working_folder(imported):
    config = imported("cd /srv; vllm serve org/m --chat-template t.jinja --tokenizer org/t --served-model-name a.py")
    assert config["engine_args"] == [
        "--chat-template",
        "/srv/t.jinja",
        "--tokenizer",
        "org/t",
        "--served-model-name",
        "a.py",
    ]


def test_notes_that_change_the_behaviour_come_first(imported):
    imported("docker run -d --rm --net host -e A=$ABSENT lab/llm vllm serve --model m -tp 2")
    notes = imported.notes.splitlines()
    assert "$ABSENT" in notes[0] and notes[-1] == "in the config, --model is model, -tp is parallel.tp"


@pytest.mark.parametrize(
    ("command", "is_checked"),
    [
        ("vllm serve m -tp 4 -dcp 2", True),
        ("vllm serve m -tp 6", False),
        ("docker run lab/vllm:fork --model m -tp 4 -dcp 2", False),
        ("docker run vllm/vllm-openai:v0.30.0 --model m -tp 3", True),
    ],
)
def test_a_layout_that_tells_of_a_fork_is_trusted(imported, command, is_checked):
    assert parse_config(imported(command)).parallel.check == is_checked == ("parallel.check" not in imported.notes)


def test_a_command_for_each_node_gives_one_deployment(imported):
    config = imported("""\
        export NCCL_DEBUG=WARN
        HOSTS=(198.51.100.1 198.51.100.2)
        for rank in 1 0; do
          FLAGS="--port 81"; [ $rank = 0 ] || FLAGS="--headless --x"
          ssh ${HOSTS[$rank]} "NCCL_DEBUG=$NCCL_DEBUG VLLM_HOST_IP=${HOSTS[$rank]} NCCL_SOCKET_IFNAME=en$rank \\
            vllm serve m -tp 4 --nnodes 2 --node-rank $rank --master-addr ${HOSTS[0]} $FLAGS" &
        done""")
    assert (config["parallel"], config["listen"]) == ({"tp": 4, "nodes": 2}, "0.0.0.0:81")
    assert config["env"] == {"NCCL_DEBUG": "WARN"} and "differs in --x" in imported.notes
    assert config["placement"] == [
        {"address": f"198.51.100.{rank + 1}", "env": {"NCCL_SOCKET_IFNAME": f"en{rank}"}} for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    ("script", "first"),
    [
        ("sglang serve m --tp 4 --nnodes 2 --node-rank $1 --dist-init-addr head:5000", "head"),
        ("VLLM_HOST_IP=198.51.100.1 vllm serve m -tp 4 --nnodes 2", "198.51.100.1"),
        ("vllm serve m -dp 4 --data-parallel-size-local 2 --data-parallel-address 127.0.0.1", None),
        ("ray start --head; ssh b ray start --address a:6379; vllm serve m -tp 2 -pp 2", None),
    ],
)
def test_one_command_may_stand_for_all_nodes(imported, script, first):
    config = imported(script)
    assert config["parallel"]["nodes"] == 2 and "env" not in config
    assert config.get("placement") == (first and [{"address": first}, {}])


OPTIONS = """\
    model: org/m
    tensor_parallel_size: 2
    max-model-len: 8k
    enable-prefix-caching: false
    enforce-eager: false
    trust-remote-code: yes
    served-model-name: [a, b]
    speculative-config: {method: ngram, num_speculative_tokens: 3}
    """


def test_an_engines_config_file_is_read_alone_or_under_the_command_line(imported):
    alone = imported(OPTIONS)
    assert (alone["model"], alone["parallel"], alone["max_context_tokens"]) == ("org/m", {"tp": 2}, 8000)
    assert alone["engine_args"] == [
        *("--no-enable-prefix-caching", "--trust-remote-code", "--served-model-name", "a", "b"),
        *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}'),
    ]
    imported.beside("o.yaml", OPTIONS)
    assert imported("vllm serve other -tp 4 --config o.yaml") == alone | {"model": "other", "parallel": {"tp": 4}}
    assert imported("docker run -v .:/etc/llm lab/vllm --config /etc/llm/o.yaml")["model"] == "org/m"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("vllm serve m \\\n --max-model-len 8Ki", "line 2: --max-model-len: '8Ki' is not a number that vllm takes"),
        ("vllm serve m \\\n -tp 0", "line 2: -tp must be from 1"),
        ("vllm serve m \\\n --gpu-memory-utilization 85", "line 2: --gpu-memory-utilization: '85' is not a number"),
        ("vllm serve m \\\n --port", "line 2: --port has no value"),
        ("vllm serve m \\\n --port http", "line 2: '0.0.0.0:http' is not HOST:PORT"),
        ("vllm serve m --port 1 \\\n stray", "line 2: a word belongs to no flag"),
        ("\nvllm serve --port 1", "line 2: no model is named"),
        ("\nvllm serve m --config gone.yaml", "line 2: --config: gone.yaml is not on this machine"),
    ],
)
def test_a_bad_flag_is_refused_with_its_line(imported, script, message):
    assert message in imported.refusal(script)


@pytest.mark.parametrize("key", ["admin", "metrics"])
def test_tidegates_own_ports_make_way_for_the_recipes(imported, key):
    port = getattr(parse_config({"model": "m"}), key).listen.port
    config = parse_config(imported(f"vllm serve m --port {port}"))
    assert config.listen.port == port and f"{key}.listen moves" in imported.notes
    assert len({config.listen.port, config.admin.listen.port, config.metrics.listen.port}) == 3


def test_sglangs_config_file_is_told_by_any_key_of_its_own(imported):
    config = imported("model: org/m\ntp: 2\nmem_fraction_static: 0.8")
    assert (config["engine"], config["parallel"], config.get("engine_args")) == ("sglang", {"tp": 2}, None)


def test_a_hub_token_from_a_command_is_left_out_but_an_api_key_is_refused(imported):
    assert "env" not in imported("HF_TOKEN=$(pass hub) vllm serve m") and "line 1: HF_TOKEN" in imported.notes
    assert "line 1: VLLM_API_KEY" in imported.refusal("VLLM_API_KEY=$(pass chat) vllm serve m")


def test_an_endpoint_on_a_unix_socket_is_not_opened_to_the_network(imported):
    assert imported("vllm serve m --uds /run/llm.sock")["listen"] == "127.0.0.1:8000"
