"""Judge what the hosts have found out about themselves. Pure."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from tidegate.controller.config.units import show_bytes
from tidegate.controller.processes.hosts.request import Request
from tidegate.controller.processes.hosts.survey import Survey


def problems(request: Request, surveys: Mapping[str, Survey], needed_bytes: Mapping[str, int]) -> Iterator[str]:
    """Of the hosts that have answered."""
    config, hosts_by_identity = request.config, dict[str, str]()
    wants_gpus = config.device == "cuda" or (config.device is None and any(own.gpus for own in surveys.values()))
    for host, own in surveys.items():
        said, (first_host, first) = list(own.problems), next(iter(surveys.items()))
        if (twin := hosts_by_identity.setdefault(own.identity, host)) != host:
            said.append(f"it is the same machine as {twin}")
        if own.running is not None:
            said.append(f"it still runs a part of {config.deployment_name}; to end that, {way_to_end(own)}")
        if own.platform.python != first.platform.python:
            versions = f"it has Python {own.platform.python}, and {first_host} has {first.platform.python}"
            said.append(f"{versions}; Ray needs the same on all")
        if own.free_bytes < needed_bytes[host]:
            room = f"{own.cache} has {show_bytes(own.free_bytes)} free"
            said.append(f"{room}, and Tidegate needs {show_bytes(needed_bytes[host])} there")
        if wants_gpus and own.gpus is not None and own.gpus < config.layout.ranks_per_node:
            said.append(f"its {config.layout.ranks_per_node} ranks need a GPU each, and it has {own.gpus}")
        if config.python and request.pythons and not own.engine_pythons:
            said.append(f"python: {request.pythons[0]} is missing there, or has no {config.engine}")
        elif request.pythons and not (config.python or engine_python(request, surveys) or own.has_installed_engine):
            lack = (
                f"no interpreter has {config.engine} on all hosts"
                if own.engine_pythons
                else f"it has no {config.engine}"
            )
            said.append(f"{lack}; set `python` or `container`, or run `tidegate install-engine` there")
        yield from (f"{host}: {problem}" for problem in said)


def engine_python(request: Request, surveys: Mapping[str, Survey]) -> str | None:
    return next((own for own in request.pythons if all(own in host.engine_pythons for host in surveys.values())), None)


def way_to_end(survey: Survey) -> str:
    """In words that hold for the orders of any version."""
    return f"run this there: echo >> {shlex.quote(str(PurePath(survey.run_folder, 'stops')))}"
