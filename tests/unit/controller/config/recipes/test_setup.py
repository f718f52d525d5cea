"""What runs in a container before the engine becomes `container.setup`."""

import shlex
import subprocess

import pytest


def in_container(script, options=""):
    return f"docker run {options} --entrypoint bash lab/llm -c {shlex.quote(script)}"


@pytest.mark.parametrize(
    ("script", "setup"),
    [
        ("bash /fix/a.sh && exec {}", ["bash /fix/a.sh"]),
        (
            "set -e; echo hi; pip install -U 'x>=2'; export A=1; python /p.py; {}",
            ["pip install -U 'x>=2'", "python /p.py"],
        ),
        ("cd /src; git apply /p/*.diff || true; {}", ["cd /src && git apply /p/*.diff || true"]),
        ("until nc -z head 6379; do sleep 1; done; nvidia-smi; ray start --head; {}", None),
        ("{} & sleep 9; python /warm.py; wait", None),
    ],
)
def test_the_commands_before_the_engine_are_kept_as_typed(imported, script, setup):
    assert imported(in_container(script.format("vllm serve m")))["container"].get("setup") == setup


@pytest.mark.parametrize(
    "script",
    [
        "D=$(echo made); N=unused; mkdir $D; echo 1 > $D/a",
        "mkdir a; cd $(ls); touch b; cd ..; touch c",
        "cat > a <<END\nin $WHERE\nEND\nsed -i s/in/at/ a",
        "put() { echo $1 >> a; }; for n in 1 2; do put $n; done",
        "[ -f absent ] && touch a; test -d . && touch b",
        "touch a.p b.p; for file in *.p; do echo $file | tee -a list; done",
    ],
)
def test_the_setup_leaves_the_files_that_the_script_would(imported, tmp_path, script):
    def files_after(commands, folder):
        folder.mkdir()
        for command in commands:
            subprocess.run(
                ["bash", "-c", command], cwd=folder, env={"WHERE": "here", "PATH": "/usr/bin:/bin"}, check=True
            )
        return {path.relative_to(folder): path.is_file() and path.read_text() for path in folder.rglob("*")}

    setup = imported(in_container(f"{script}\nvllm serve m", "-e WHERE=here"))["container"]["setup"]
    assert files_after(setup, tmp_path / "imported") == files_after([script], tmp_path / "typed") != {}


def test_what_is_done_to_a_waiting_container_is_its_setup(imported):
    imported.beside("fix.py", "")
    config = imported("""\
        docker run -d --name llm lab/llm bash -c 'pip install a && sleep infinity'
        docker cp fix.py llm:/opt/fix.py
        docker exec -w /opt llm python fix.py
        docker exec llm vllm serve m
        docker exec llm python warm.py""")
    assert config["container"]["args"] == ["-v", f"{imported.folder}/fix.py:/mnt/setup/fix.py:ro"]
    copy = "mkdir -p /opt && cp -r /mnt/setup/fix.py /opt/fix.py"
    assert config["container"]["setup"] == ["pip install a", copy, "cd /opt && python fix.py"]
    assert imported.notes.count("python (line") == 1 and "python (line 5)" in imported.notes


def test_a_program_that_keeps_the_container_alive_is_no_setup(imported):
    config = imported("docker run -d --name llm lab/llm /idle.sh\ndocker exec llm vllm serve m")
    assert "setup" not in config["container"] and "idle.sh (line 1)" in imported.notes


def test_a_mounted_script_keeps_its_name_for_its_setup(imported):
    imported.beside("start", '#!/bin/bash\npython "$(dirname "$0")/fix.py"\nvllm serve m\n')
    (command,) = imported("docker run -v .:/app lab/llm /app/start")["container"]["setup"]
    assert shlex.split(command) == ["bash", "-c", 'python "$(dirname "$0")/fix.py"', "/app/start"]


def test_the_setup_takes_a_secret_from_the_engines_variables(imported):
    script = 'docker run {} lab/llm bash -c "hf login --token $HF_TOKEN && vllm serve m"'
    config = imported(script.format("-e HF_TOKEN"), HF_TOKEN="hf_0123456789")
    assert config["container"]["setup"] == ["hf login --token ${HF_TOKEN}"]
    assert "depends on $HF_TOKEN" in imported.refusal(script.format(""), HF_TOKEN="hf_0123456789")


RECIPE = "recipe_version: '2'\nmodel: m\ncontainer: lab/vllm\ndefaults: {port: 81}\n"


@pytest.mark.parametrize("mod", ["mods/my fix", "my fix", "'@registry/my fix'"])
def test_a_mod_is_mounted_and_runs_after_the_hooks(imported, mod):
    imported.beside("mods/my fix/run.sh", "true")
    config = imported(f"{RECIPE}pre_exec: ['echo {{port}} > /port']\nmods: [{mod}]", name="recipes/chat.yaml")
    assert config["container"]["args"][-2:] == ["-v", f"{imported.folder}/mods/my fix:/mnt/setup/my fix:ro"]
    hook, run = config["container"]["setup"]
    assert hook == "echo 81 > /port" and run.endswith("cd '/workspace/mods/my fix' && bash run.sh")


def test_the_sparks_launcher_applies_its_mods_too(imported):
    imported.beside("mods/fix/run.sh", "true")
    config = imported("./launch-cluster.sh --apply-mod mods/fix exec vllm serve m")
    assert "/workspace/mods/fix && bash run.sh" in config["container"]["setup"][0]


@pytest.mark.parametrize(
    ("key", "reason"), [("mods: [mods/gone]", "the mod mods/gone is missing"), ("pre_exec: [copy: gone]", "is missing")]
)
def test_a_mod_or_a_file_that_is_missing_is_refused(imported, key, reason):
    assert reason in imported.refusal(RECIPE + key)


def test_a_write_on_the_host_is_named(imported):
    imported("echo 3 > /proc/sys/vm/drop_caches\nvllm serve m > log")
    assert "the write to /proc/sys/vm/drop_caches (line 1)" in imported.notes and "log" not in imported.notes


def test_a_cd_before_the_engine_is_the_containers_working_folder(imported):
    assert imported(in_container("cd /src && vllm serve org/m", "-w /"))["container"]["args"] == ["-w", "/src"]
