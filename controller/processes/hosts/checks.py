"""Judge what the hosts have found out about themselves. Pure."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from tidegate.controller.config.units import show_bytes
from tidegate.controller.processes.hosts.request import Request
from tidegate.controller.processes.hosts.survey import Survey


def problems(request: Request, surveys: Mapping[str, Survey], needed_bytes: Mapping[str, int]) -> Iterator[str]:
    """Yield the problems of the hosts that have answered."""
    config = request.config
    hosts_by_identity: dict[str, str] = {}
    wants_gpus = config.device == "cuda" or (config.device is None and any(survey.gpus for survey in surveys.values()))
    for host, survey in surveys.items():
        host_problems = list(survey.problems)
        first_host, first = next(iter(surveys.items()))
        if (twin := hosts_by_identity.setdefault(survey.identity, host)) != host:
            host_problems.append(f"it is the same machine as {twin}")
        if survey.running is not None:
            host_problems.append(f"it still runs a part of {config.deployment_name}; to end that, {way_to_end(survey)}")
        if survey.platform.python != first.platform.python:
            versions = f"it has Python {survey.platform.python}, and {first_host} has {first.platform.python}"
            host_problems.append(f"{versions}; Ray needs the same on all")
        if survey.free_bytes < needed_bytes[host]:
            free_space = f"{survey.cache} has {show_bytes(survey.free_bytes)} free"
            host_problems.append(f"{free_space}, and Tidegate needs {show_bytes(needed_bytes[host])} there")
        if wants_gpus and survey.gpus is not None and survey.gpus < config.layout.ranks_per_node:
            host_problems.append(f"its {config.layout.ranks_per_node} ranks need a GPU each, and it has {survey.gpus}")
        if config.python and request.pythons and not survey.engine_pythons:
            host_problems.append(f"python: {request.pythons[0]} is missing there, or has no {config.engine}")
        elif request.pythons and not (config.python or engine_python(request, surveys) or survey.has_installed_engine):
            lack = (
                f"no interpreter has {config.engine} on all hosts"
                if survey.engine_pythons
                else f"it has no {config.engine}"
            )
            host_problems.append(f"{lack}; set `python` or `container`, or run `tidegate install-engine` there")
        yield from (f"{host}: {problem}" for problem in host_problems)


def engine_python(request: Request, surveys: Mapping[str, Survey]) -> str | None:
    for python in request.pythons:
        if all(python in survey.engine_pythons for survey in surveys.values()):
            return python
    return None


def way_to_end(survey: Survey) -> str:
    """Say how to end the host's part of a deployment, which needs no controller."""
    return f"run this there: echo >> {shlex.quote(str(PurePath(survey.run_folder, 'stops')))}"
