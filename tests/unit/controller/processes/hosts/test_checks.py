"""The survey of this machine, and what is made of it for other hosts."""

import dataclasses
import sys

import pytest
from pydantic import TypeAdapter

from tests.unit.controller.processes.hosts.test_request import request
from tidegate.controller.processes.hosts import checks, orders, survey
from tidegate.controller.processes.hosts.ssh import Shell
from tidegate.controller.state import leases
from tidegate.workers.node import interfaces

INSTALLED, BARE = survey.Provisions([], True, [], []), survey.Provisions([], False, [], [])


def surveyed(asked):
    session = Shell("here", direct=True).run_modules([sys.executable], interfaces, orders, leases, survey)
    session.send(dataclasses.asdict(dataclasses.replace(asked.questions(0), listeners={})))
    answer, error = session.answer(), session.close()
    assert answer, error
    return TypeAdapter(survey.Survey).validate_python(answer)


@pytest.mark.parametrize(
    ("script", "problems"),
    [
        ("[ $1 != image ] || printf 'id amd64\\nnull'", []),
        ('[ "$1" = info ]', ["container: it has no image fork:1; run `podman pull fork:1` there"]),
        ("exit 1", ["container: `podman info` fails for this user; run that there to see why"]),
    ],
)
def test_a_hosts_image_and_env_file_are_looked_at(tmp_path, monkeypatch, script, problems):
    (tmp_path / "podman").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "podman").chmod(0o755)
    (tmp_path / ".env").write_text("NCCL_IB_HCA==mine\nHF_TOKEN=secret\n")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    container = {"image": "fork:1", "runtime": "podman", "args": "--env-file .env"}
    answer = surveyed(request(tmp_path, "a", container=container))
    assert (
        answer.models[0].engine_problems == problems
        and answer.settings["NCCL_IB_HCA"] == "=mine"
        and "secret" not in str(answer)
    )


def test_hosts_that_do_not_fit_each_other_or_the_config_are_named(tmp_path):
    asked = request(tmp_path, parallel={"tp": 4})
    good = dataclasses.replace(surveyed(asked), problems=[], gpus=2, models=[INSTALLED])
    older = dataclasses.replace(good.platform, python="3.0")
    changes = {"platform": older, "gpus": 1, "free_bytes": 0, "running": {}, "models": [BARE]}
    bad = dataclasses.replace(good, identity="another", **changes)
    problems = list(checks.problems(asked, {"a": good, "b": bad}, {"a": 0, "b": 1}))
    starts = ("it still runs a part", "it has Python 3.0, and a", good.cache, "its 2 ranks need", "it has no sglang")
    assert all(problem.startswith(f"b: {start}") for problem, start in zip(problems, starts, strict=True))


def test_a_host_needs_only_the_models_that_may_run_there_and_the_first_needs_every_folder(tmp_path):
    models = [
        {"name": "big", "model": "/m/big", "parallel": {"tp": 2}},
        {"name": "small", "model": "/m/small", "placement": [{"address": "b"}], "python": "/no/python"},
    ]
    asked = request(tmp_path, "a,b,c", model=None, models=models)
    answer = surveyed(asked)
    found = dataclasses.replace(answer, gpus=1, models=[INSTALLED, answer.models[1]])
    surveys = {host: dataclasses.replace(found, identity=host) for host in "abc"}
    assert asked.problems == [] and list(checks.problems(asked, surveys, dict.fromkeys("abc", 0))) == [
        "a: models[small].model: cannot read /m/small/config.json",
        "b: models[small].model: cannot read /m/small/config.json",
        "b: models[small].python: /no/python is missing there, or has no sglang",
    ]
