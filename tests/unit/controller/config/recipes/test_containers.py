"""`docker run` lines, compose files and the Sparks' recipes."""

import pytest


def test_docker_runs_options_go_to_those_who_see_to_them(imported):
    imported.beside("llm.env", "# a comment\nA=from the file\nB='as typed'\n")
    config = imported(
        """\
        docker rm -f llm 2> /dev/null || true
        ID=$(sudo docker run -itd --rm --name=llm --restart always --gpus '"device=2,3"' --ipc host --shm-size 8g \\
          --env-file llm.env -eA=1 --env=C=a=b -e PASSED -e ABSENT -p 127.0.0.1:81:9000 -p 22:22 $MORE_OPTIONS \\
          -v ./models:/models:ro -v "$HOME/hf":/hf --privileged --ulimit stack=1 -w /models --entrypoint python \\
          lab/sglang:1 -m sglang.launch_server --model-path /models/m --host 0.0.0.0 --port 9000 --x)""",
        PASSED="2",
    )
    args = ["--gpus", '"device=2,3"', "-v", f"{imported.folder}/models:/models:ro", "-v", "/home/op/hf:/hf"]
    assert config == {
        "engine": "sglang",
        "model": "/models/m",
        "python": "python",
        "container": {"image": "lab/sglang:1", "args": [*args, "--privileged", "--ulimit", "stack=1", "-w", "/models"]},
        "listen": "127.0.0.1:81",
        "engine_args": ["--x"],
        "env": {"A": "1", "B": "'as typed'", "C": "a=b", "PASSED": "2"},
    }
    assert "dropped -i, -t, -d, --rm, --name, --restart, --ipc, --shm-size" in imported.notes
    assert "$ABSENT, which is not set" in imported.notes


@pytest.mark.parametrize(
    "rest",
    [
        "vllm/vllm-openai org/m",
        "vllm/vllm-openai --model org/m",
        "vllm/vllm-openai serve org/m",
        "lab/llm --model org/m --max-model-len auto",
        "--entrypoint vllm lab/llm serve org/m",
        "--entrypoint= lab/llm vllm serve org/m",
        "--entrypoint /bin/bash lab/llm -lc 'pip install -U x && export PATH=/x:$PATH && exec vllm serve $M'",
        "-i lab/llm bash <<'END'\nvllm serve $M\nEND",
        "-d --name llm lab/llm sleep infinity\ndocker exec -it llm bash -c 'vllm serve $M'",
        "-it lab/llm bash\nvllm serve org/m",
    ],
)
def test_the_engine_is_found_in_the_command_or_the_image(imported, rest):
    config = imported(f"export HOST_ONLY; docker run --gpus all --net=host -e M=org/m {rest}")
    assert (config["engine"], config["model"], config["env"]) == ("vllm", "org/m", {"M": "org/m"})
    assert "args" not in config["container"] and config["listen"] == "0.0.0.0:8000"
    assert "dropped --gpus, --net" in imported.notes


@pytest.mark.parametrize(
    ("options", "listen"),
    [
        ("-p 81:8000/tcp", "0.0.0.0:81"),
        ("-p [::1]:81:8000", "[::1]:81"),
        ("-p 9000-9009:7999-8008", "0.0.0.0:9001"),
        ("--network host -p 81:8000", "0.0.0.0:8000"),
        ("-p 81:82", "127.0.0.1:8000"),
    ],
)
def test_the_endpoint_is_where_clients_found_it_and_no_more_open(imported, options, listen):
    config = imported(f"podman run {options} lab/vllm --model m")
    assert (config["listen"], config["container"]["runtime"]) == (listen, "podman")


def test_a_command_runs_in_the_container_of_its_own_host(imported):
    config = imported("""\
        for n in 0 1; do ssh gpu$n "ID=\\$(docker run -d --name llm -e RANK=$n -e IF=en$n lab/llm sleep 1d)"; done
        for n in 0 1; do ssh gpu$n docker exec llm vllm serve m -tp 2 --nnodes 2 --node-rank $n; done""")
    assert config["placement"] == [{"env": {"RANK": rank, "IF": f"en{rank}"}} for rank in "01"]
    assert imported("ID=$(docker run -d lab/llm sleep 1d); docker exec $ID vllm serve m")["model"] == "m"


def test_a_compose_file_gives_its_one_engine(imported):
    imported.beside(".env", 'TAG="2" # the build\nPORT=81\n')
    imported.beside("llm.env", "FILED='a b'\nA=lost\n")
    config = imported(
        """\
        x-base: &base {restart: always, ipc: host}
        services:
          metrics: {image: prom/prometheus, command: [--config.file=/p.yml]}
          spare: {image: lab/vllm, command: --model other, profiles: [test]}
          llm:
            <<: *base
            image: lab/vllm:${TAG}
            ports: [{target: 8000, published: "${PORT:-80}"}]
            env_file: llm.env
            environment: {A: 1.10, TP: "${TP:-${DEFAULT_TP:-2}}", PASSED: }
            volumes: [~/hf:/hf, "kernels:/k", {type: bind, source: ./m, target: /m, read_only: true}]
            ulimits: {nofile: {soft: 1, hard: 2}}
            cap_add: [SYS_NICE]
            healthcheck: {test: curl localhost}
            deploy: {resources: {reservations: {devices: [{device_ids: ["4", "5"]}]}}}
            entrypoint: [bash, -c]
            command:
              - |
                vllm serve /m -tp $$TP \\
                  --x '{"a": 1}'
        volumes: {kernels: }
        """,
        PORT="82",
        PASSED="3",
    )
    assert config["container"] == {
        "image": "lab/vllm:2",
        "args": [
            *("-v", "/home/op/hf:/hf", "-v", "lab_kernels:/k", "-v", f"{imported.folder}/m:/m:ro"),
            *("--cap-add", "SYS_NICE", "--ulimit", "nofile=1:2", "--gpus", '"device=4,5"'),
        ],
    }
    assert config["env"] == {"FILED": "a b", "A": "1.10", "TP": "2", "PASSED": "3"}
    assert (config["listen"], config["parallel"]) == ("0.0.0.0:82", {"tp": 2})
    assert config["engine_args"] == ["--x", '{"a": 1}']
    for message in (
        "line 3: service metrics is left out",
        "line 4: service spare is left out",
        "not used: healthcheck",
    ):
        assert message in imported.notes


FIRST_VERSION = """\
    recipe_version: "1"
    name: pair
    container: vllm-node
    build_args: [--tf5]
    defaults: {tp: 2, draft: 3, idle: 1}
    env: {A: 1, B: "$A-2"}
    command: |
      vllm serve org/m -tp {tp} \\
        --j '{{"n":{draft}}}' \\
    """


def test_a_recipe_of_spark_vllm_docker_has_a_node_for_each_rank(imported):
    config = imported(FIRST_VERSION)
    assert (config["parallel"], config["engine_args"]) == ({"tp": 2, "nodes": 2}, ["--j", '{"n":3}'])
    assert config["container"] == {"image": "vllm-node", "args": ["--privileged"]}
    assert config["env"] == {"A": "1", "B": "1-2"}
    for message in ("line 4: the key build_args is not used", "does not use idle", "NCCL_IB_HCA"):
        assert message in imported.notes
    by_hand = imported("""./launch-cluster.sh -e A=1 -e B=1-2 exec vllm serve org/m -tp 2 --j '{"n":3}'""")
    assert by_hand == config


def test_a_recipe_of_sparkrun_fills_in_its_command_or_makes_one(imported):
    recipe = """\
        model: org/m
        runtime: sglang
        container: lab/sglang
        env: {N: "{launch.num_nodes}", P: "{config.port}", CACHE: "{launch.runtime_cache_dir}/x"}
        defaults:
          port: 81
          tensor_parallel: 2
          max_model_len: 4096
          gpu_memory_utilization: 0.8
          trust_remote_code: true
          extra_config: '{"ranks": {tensor_parallel}}'
        """
    command = """command: |
          sglang serve --model-path {model} --port {port} --tp {tensor_parallel} --context-length {max_model_len} \\\x20
            --mem-fraction-static {gpu_memory_utilization} --trust-remote-code --extra-config '{extra_config}'
        """
    config = imported(recipe)
    assert config == imported(recipe + command)
    assert (config["parallel"], config["max_context_tokens"]) == ({"tp": 2, "nodes": 2}, 4096)
    assert config["engine_args"] == ["--trust-remote-code", "--extra-config", '{"ranks": 2}']
    assert config["env"] == {"N": "2", "P": "81"} and "line 4: CACHE depends on" in imported.notes


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (FIRST_VERSION.replace("{draft}", "{drafts}"), "line 9: {drafts} is not in `defaults`"),
        (FIRST_VERSION.replace("{tp} ", "$(nproc) "), "line 8: -tp depends on the output of `nproc`"),
        ("model: m\nruntime: llama-cpp\ndefaults: {}", "line 2: Tidegate runs vLLM and SGLang, and not llama-cpp"),
        ("services:\n  a: {image: vllm, command: --model a}\n  b: {image: vllm, command: --model b}", "line 3: this"),
        ("services:\n  a:\n    image: vllm\n    command: --model ${M:?}", "line 4: --model depends on $M"),
        ("services:\n  a:\n    extends: b", "line 3: `extends` is not followed"),
        ("services:\n  db: {image: postgres}", "line 2: no launch"),
        ("\ndocker exec llm vllm serve m", "line 2: this file does not start the container"),
        ("\ndocker run -v $MODELS:/m lab/vllm --model /m", "line 2: -v depends on $MODELS"),
        ("\ndocker run -e MODEL=m lab/llm", "line 2: no launch of vLLM or SGLang is found, here (the entrypoint of"),
        ("# ours\nmodel: m\nengine: vllm", "line 2: this is a config of Tidegate's already"),
        ("kind: Pod\nspec: {}", "line 1: no launch"),
        ("apiVersion: v1\nkind: Pod\n---\napiVersion: v1\nkind: Service", "line 1: Kubernetes manifests are not read"),
        ("services:\n  a: {image: lab/llm, command: /opt/go.sh}", "is in the image, where it cannot be read"),
        ("docker run -e MODEL=m lab/llm", "`tidegate import --running`"),
        ("recipe_version: '2'\nmodel: m\ncommand_a: x\ncommand_b: y", "line 3: the recipe has command_a and command_b"),
        ("services:\n  a: {image: vllm, command: --model m, env_file: gone.env}", "gone.env, which is not on this"),
    ],
)
def test_what_is_no_launch_or_leaves_it_open_is_refused_with_its_line(imported, recipe, message):
    assert message in imported.refusal(recipe)


@pytest.mark.parametrize(
    ("rest", "model"),
    [
        ("lab/vllm:fork /opt/bin/vllm-entry serve org/m -tp 2", "org/m"),
        ("--entrypoint /start.sh lab/chat serve org/m -tp 2", "org/m"),
        ("lab/chat bash -c 'exec with-vllm serve org/m -tp 2'", "org/m"),
        ("lab/chat serve org/m -tp 2", "org/m"),
        ("lab/chat org/m -tp 2", "org/m"),
        ("-v /srv/m:/weights lab/chat /weights -tp 2", "/weights"),
    ],
)
def test_an_images_own_launcher_is_taken_for_the_engine_with_a_note(imported, rest, model):
    config = imported(f"docker run {rest}")
    assert (config["engine"], config["model"], config["parallel"]) == ("vllm", model, {"tp": 2})
    assert "is taken to" in imported.notes


@pytest.mark.parametrize("command", ["/opt/bin/other --max-model-len 9", "ollama serve --port 1"])
def test_another_program_in_an_image_is_no_engine(imported, command):
    assert "no launch" in imported.refusal(f"docker run lab/chat {command}")


def test_a_compose_files_names_take_variables(imported):
    config = imported("""\
        name: ${STACK:-chat}
        services:
          llm: {image: vllm/vllm-openai, command: org/m, volumes: ["jit:/jit", "hub:/hub"]}
        volumes:
          jit:
          hub: {name: "${HUB:-weights}"}
        """)
    assert config["container"]["args"] == ["-v", "chat_jit:/jit", "-v", "weights:/hub"]


def test_a_spark_recipes_list_of_numbers_is_several_words(imported):
    config = imported('recipe_version: "2"\nmodel: org/m\nruntime: sglang\ndefaults: {cuda_graph_bs: 1 2 8}')
    assert config["engine_args"] == ["--cuda-graph-bs", "1", "2", "8"]


def test_a_compose_file_gives_the_service_that_is_asked_for(imported):
    compose = """\
        services:
          day: {image: lab/vllm, profiles: [day], command: --model a}
          night: {image: lab/vllm, profiles: [night], command: --model b}
        """
    assert imported(compose, service="night")["model"] == "b"
    assert "--service day or --service night" in imported.refusal(compose)
    assert "did you mean night?" in imported.refusal(compose, service="nigth")
    assert "--service is for a compose file" in imported.refusal("vllm serve m", service="night")


SECOND_VERSION = "recipe_version: '2'\nmodel: org/m\ncontainer: lab/vllm\n"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ('{{"a":{{"n":{n}}}}}', '{"a":{"n":4}}'),
        ('{"a":{"n":{n}}}', '{"a":{"n":4}}'),
        ("{doubled}", '{"n":4}'),
        ('{{"a":{nested}}}', '{"a":{"b":{"c":1}}}'),
    ],
)
def test_sparkruns_doubled_braces_stand_for_one_and_nested_json_stays(imported, typed, value):
    defaults = """defaults: {n: 4, doubled: '{{"n":{n}}}', nested: '{"b":{"c":1}}'}"""
    config = imported(f"{SECOND_VERSION}{defaults}\ncommand: |\n  vllm serve m --j '{typed}'")
    assert config["engine_args"] == ["--j", value]


@pytest.mark.parametrize(("flags", "name"), [("", "coder"), ("--served-model-name stated", "stated")])
def test_sparkruns_served_name_is_appended_to_a_command_that_has_none(imported, flags, name):
    config = imported(f"{SECOND_VERSION}defaults: {{served_model_name: coder}}\ncommand: vllm serve m {flags}")
    assert config["engine_args"] == ["--served-model-name", name]


def test_each_key_of_a_recipe_is_used_or_named(imported):
    config = imported(
        f"{SECOND_VERSION}volumes: ['~/w:/w:ro']\ntweaks: [a.py]\nmodel_revision: v2\ncommand: vllm serve /w"
    )
    assert config["container"]["args"][-2:] == ["-v", "/home/op/w:/w:ro"]
    assert "line 5: the key tweaks is not used" in imported.notes and "does not use model_revision" in imported.notes


def test_an_empty_variable_does_not_hide_the_nodes(imported):
    config = imported('docker run -e HF_TOKEN="${HF_TOKEN:-}" -e NCCL_IB_HCA=${HCA:-} -e A= lab/vllm --model m')
    assert config["env"] == {"A": ""}
    assert "HF_TOKEN is empty" in imported.notes and "NCCL_IB_HCA is empty" in imported.notes
