"""Judge what the hosts have found out about themselves. Pure."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from tidegate.controller.config.entries import with_prefix
from tidegate.controller.config.units import show_bytes
from tidegate.controller.processes.hosts.fitting import host_named, nodes_of_entry
from tidegate.controller.processes.hosts.request import Request
from tidegate.controller.processes.hosts.survey import Provisions, Survey


def problems(request: Request, surveys: Mapping[str, Survey], needed_bytes: Mapping[str, int]) -> Iterator[str]:
    """Yield the problems of the hosts that have answered."""
    config = request.config
    hosts_by_identity: dict[str, str] = {}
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
        for name in request.models:
            host_problems += (with_prefix(name, problem) for problem in _lacks(request, surveys, name, host))
        yield from (f"{host}: {problem}" for problem in host_problems)


def _lacks(request: Request, surveys: Mapping[str, Survey], name: str, host: str) -> Iterator[str]:
    """Yield what the host lacks for that model. The controller reads every model's folder on the first."""
    config, survey = request.models[name], surveys[host]
    has = _provisions(request, survey, name)
    may_run_there = host in _hosts_of(request, surveys, name)
    if may_run_there:
        yield from has.engine_problems
    if may_run_there or host == request.hosts[0]:
        yield from has.model_problems
    if not may_run_there:
        return
    wants_gpus = config.device == "cuda" or (config.device is None and any(other.gpus for other in surveys.values()))
    ranks = config.layout.world_size // nodes_of_entry(config, len(request.hosts), fewest_gpus(surveys))
    if wants_gpus and survey.gpus is not None and survey.gpus < ranks:
        yield f"its {ranks} ranks need a GPU each, and it has {survey.gpus}"
    if config.container or (config.python and has.pythons):
        return
    if config.python:
        yield f"python: {request.pythons(config)[0]} is missing there, or has no {config.engine}"
    elif not (config.engine in engine_pythons(request, surveys) or has.has_installed_engine):
        lack = f"no interpreter has {config.engine} on all hosts" if has.pythons else f"it has no {config.engine}"
        yield f"{lack}; set `python` or `container`, or run `tidegate install-engine` there"


def engine_pythons(request: Request, surveys: Mapping[str, Survey]) -> dict[str, str]:
    """Return, by engine, the interpreter for the models that name none, if one does for all on all their hosts."""
    candidates: dict[str, list[str]] = {}
    for name, config in request.models.items():
        if not (config.python or config.container):
            found = [_provisions(request, surveys[host], name).pythons for host in _hosts_of(request, surveys, name)]
            so_far = candidates.get(config.engine, request.pythons(config))
            candidates[config.engine] = [python for python in so_far if all(python in pythons for pythons in found)]
    return {engine: pythons[0] for engine, pythons in candidates.items() if pythons}


def fewest_gpus(surveys: Mapping[str, Survey]) -> int:
    return min((survey.gpus for survey in surveys.values() if survey.gpus), default=0)


def other_names(surveys: Mapping[str, Survey]) -> list[list[str]]:
    """Return, for each host, its name in `--hosts`, its addresses, and the names in `placement` that lead to those."""
    names = []
    for host, survey in surveys.items():
        addresses = [interface.address for interface in survey.interfaces]
        resolving = [name for name, address in survey.resolved.items() if address in addresses]
        names.append([host.removeprefix("ssh://").rpartition("@")[2].partition(":")[0], *addresses, *resolving])
    return names


def _hosts_of(request: Request, surveys: Mapping[str, Survey], name: str) -> list[str]:
    """Return the hosts on which that model may run. Only an entry of `models` can be kept to some."""
    config, names = request.models[name], other_names(surveys)
    named = [host_named(node.address, names) if node.address else None for node in config.placement]
    is_bound = name and None not in named and len(named) >= config.parallel.nodes * config.replicas
    return [host for index, host in enumerate(surveys) if index in named or not is_bound]


def _provisions(request: Request, survey: Survey, name: str) -> Provisions:
    return survey.models[list(request.models).index(name)]


def way_to_end(survey: Survey) -> str:
    """Say how to end the host's part of a deployment, which needs no controller."""
    return f"run this there: echo >> {shlex.quote(str(PurePath(survey.run_folder, 'stops')))}"
