"""systemd units."""

import os

import pytest


def test_a_unit_gives_its_variables_folder_and_command(imported):
    imported.beside("llm.env", "# the site's\nTP=4\nMORE='--a  1'\nVLLM_API_KEY=\"from the file\"\n")
    config = imported(
        f"""\
        # /etc/systemd/system/llm.service
        [Unit]
        Description=vllm serve, for the team

        [Service]
        User=root
        Environment=LOST=1
        Environment=
        Environment="A=two words" TP=2 \\
            CUDA_VISIBLE_DEVICES=4,5
        EnvironmentFile={imported.folder}/llm.env
        EnvironmentFile=-/absent.env
        WorkingDirectory=/srv
        ExecStartPre=-/usr/bin/sync
        ExecStart=/opt/env/bin/vllm serve ./m \\
        # the layout
            -tp ${{TP}} $MORE --b ${{A}} --xc '{{"n": "50%%"}}' --host 127.0.0.1
        Restart=always
        LimitMEMLOCK=infinity
        """,
        TP="8",
    )
    assert config == {
        "engine": "vllm",
        "model": "/srv/m",
        "python": "/opt/env/bin/python",
        "parallel": {"tp": 4},
        "listen": "127.0.0.1:8000",
        "engine_args": ["--a", "1", "--b", "two words", "--xc", '{"n": "50%"}'],
        "env": {
            "A": "two words",
            "TP": "4",
            "CUDA_VISIBLE_DEVICES": "4,5",
            "MORE": "--a  1",
            "VLLM_API_KEY": "from the file",
        },
    }
    for named in ("/absent.env", "User, LimitMEMLOCK", "sync (line 14)", "Restart"):
        assert named in imported.notes


def test_a_drop_in_beside_the_unit_counts(imported):
    imported.beside("llm.service.d/key.conf", "[Service]\nEnvironment=VLLM_API_KEY=open-sesame\n")
    config = imported("[Service]\nExecStart=vllm serve m", name="llm.service")
    assert config["env"] == {"VLLM_API_KEY": "open-sesame"}


def test_a_unit_may_start_a_container_or_a_shell(imported):
    config = imported("""\
        [Service]
        Environment=K=open-sesame HOST_ONLY=1
        ExecStartPre=-/usr/bin/docker rm -f %N
        ExecStart=/bin/sh -c 'exec docker run -e VLLM_API_KEY=$K -v %h/w:/w -p 81:8000 lab/vllm --model /w'
        """)
    assert (config["env"], config["listen"]) == ({"VLLM_API_KEY": "open-sesame"}, "0.0.0.0:81")
    assert config["container"]["args"] == ["-v", "/home/op/w:/w"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("EnvironmentFile=/absent.env\nExecStart=vllm serve m", "line 2: /absent.env is not on this machine"),
        ("ExecStart=vllm serve m\n  --api-key=open-sesame", "line 3: this is no setting"),
        ("ExecStart=vllm serve %i", "line 2: the model depends on systemd's %i"),
        ("ExecStart=vllm serve 'm", "line 2: no closing quotation"),
    ],
)
def test_a_unit_that_leaves_the_launch_open_is_refused(imported, settings, reason):
    assert reason in imported.refusal(f"[Service]\n{settings}")


def test_escapes_mean_what_they_mean_to_systemd(imported):
    unit = "[Service]\nEnvironment=A=a\\x20b\nExecStart=vllm serve m --x 'one\\ntwo' \"a\\\\n\" '\\d'"
    document = imported(unit)
    assert (document["env"], document["engine_args"]) == ({"A": "a b"}, ["--x", "one\ntwo", "a\\n", "\\d"])


def test_an_optional_file_in_a_closed_folder_is_not_taken_for_absent(imported, monkeypatch):
    stat = os.stat

    def as_another_user(path, **options):
        if str(path).startswith("/etc/closed/"):
            raise PermissionError(path)
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", as_another_user)
    assert "cannot be read" in imported.refusal("[Service]\nEnvironmentFile=-/etc/closed/env\nExecStart=vllm serve m")
