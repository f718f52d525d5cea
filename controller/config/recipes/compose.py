"""A compose file's services, each as the `docker run` that it stands for."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tidegate.controller.config.key_checks import VLLM_KEY
from tidegate.controller.config.recipes import docker
from tidegate.controller.config.recipes.commands import Commands
from tidegate.controller.config.recipes.document import Document, as_list, as_mapping, is_true
from tidegate.controller.config.recipes.findings import Container, Findings
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import Place, Word, names, unknown, unset, without_unset
from tidegate.controller.errors import Refusal, suggest

_SAME_NAME = (
    "user ipc pid userns_mode shm_size restart runtime hostname platform cap_add cap_drop security_opt group_add dns "
    "tmpfs cpus cpu_shares pids_limit oom_score_adj cgroup_parent"
)
_FLAGS = {key: "--" + key.removesuffix("_mode").replace("_", "-") for key in _SAME_NAME.split()} | {
    "container_name": "--name",
    "network_mode": "--network",
    "working_dir": "-w",
    "mem_limit": "--memory",
    "mem_reservation": "--memory-reservation",
    "memswap_limit": "--memory-swap",
    "cpuset": "--cpuset-cpus",
    "device_cgroup_rules": "--device-cgroup-rule",
}
_PAIRS = {"environment": "-e", "sysctls": "--sysctl", "labels": "--label", "extra_hosts": "--add-host"}
_SWITCHES = ("privileged", "init", "read_only", "oom_kill_disable")
_READ_ELSEWHERE = names("image command entrypoint env_file volumes ports devices ulimits deploy gpus")
_VARIABLE = re.compile(
    r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?:(:?[-+?])((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?\})"
)
_ENV_LINE = re.compile(
    r"""(?m)^[ \t]*(?:export +)?([\w.]+) *= *(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(.*?)(?:[ \t]#.*)?$)"""
)


def read_compose(document: Document, findings: Findings) -> None:
    scope = Scope(findings, str(findings.folder))
    commands = Commands(findings)
    for name, text in _env_file(findings.read(scope.path(".env")), scope).items():
        if name not in findings.environment:
            scope.assign(name, {"0": text})
    shared = {key: _filled(document.data.get(key), scope, document.place(key)) for key in ("name", "volumes")}
    document = Document(document.text, document.data | shared)
    services = {name: as_mapping(service) for name, service in as_mapping(document.data["services"]).items()}
    if findings.service is not None:
        if findings.service not in services:
            raise Refusal(f"--service: there is no service {findings.service}; {suggest(findings.service, services)}")
        services = {findings.service: services[findings.service]}
    _note_other_files(document, findings)
    has_default = False
    engine_services = []
    for name in sorted(services, key=lambda name: "profiles" in services[name]):
        service = services[name]
        launches = len(findings.launches)
        if "profiles" in service and has_default:
            findings.note(f"{document.place('services', name)}: service {name} is left out, as it has a profile")
            continue
        if "extends" in service:
            raise Refusal(
                f"{document.place('services', name, 'extends')}: `extends` is not followed; "
                "import what `docker compose config` prints"
            )
        filled = {key: _filled(value, scope, document.place("services", name, key)) for key, value in service.items()}
        commands.start_container(_run(name, filled, document, scope))
        if len(findings.launches) == launches:
            findings.note(f"{document.place('services', name)}: service {name} is left out, as it starts no engine")
            continue
        engine_services.append(name)
        if "profiles" not in service:
            has_default = True
    if len(engine_services) > 1:
        findings.choices = engine_services


def _note_other_files(document: Document, findings: Findings) -> None:
    override = findings.path.with_name(f"{findings.path.stem}.override{findings.path.suffix}")
    if "include" in document.data:
        findings.note(f"{document.place('include')}: `include` is not followed")
    if findings.read(str(override)) is not None:
        raise Refusal(f"{override.name} changes this file's services; import what `docker compose config` prints")


def _run(name: str, service: Mapping[str, Any], document: Document, scope: Scope) -> docker.Run:
    place = document.place("services", name)
    notes = []
    env: dict[str, str] = {}
    image = str(service.get("image") or f"{_project(document, scope)}-{name}")
    if "image" not in service:
        notes.append(f"{place}: the image is taken to be {image}; build it before you serve")
    if others := [key for key in service if key not in (*_FLAGS, *_PAIRS, *_SWITCHES, *_READ_ELSEWHERE)]:
        notes.append(f"{place}: these keys of the service are not used: {', '.join(others)}")
    if others := [f"deploy.{key}" for key in as_mapping(service.get("deploy")) if key != "resources"]:
        notes.append(f"{place}: these keys of the service are not used: {', '.join(others)}")
    missing = []
    for entry in as_list(service.get("env_file")):
        path = str(as_mapping(entry).get("path", entry))
        if (text := scope.findings.read(scope.path(path))) is None:
            if is_true(as_mapping(entry).get("required", True)):
                missing.append(path)
            notes.append(f"{place}: {path} is not on this machine; add to `env` what it sets, such as a key")
        env |= _env_file(text, scope)
    if missing:  # a gap is refused only if this service turns out to be the engine
        env[VLLM_KEY] = unknown(place, f"{missing[0]}, which is not on this machine")
    run = docker.Run(place, Container(image, notes=tuple(notes)), env=env)
    passing = scope.copy()
    passing.exported = set(scope.variables)
    docker.sort_options(run, [*_mounts(service, document, scope), *_options(service)], passing)
    run.command = document.words(service.get("command"), "services", name, "command")
    if service.get("entrypoint") is not None:
        run.entrypoint = document.words(service["entrypoint"], "services", name, "entrypoint")
    return run


def _project(document: Document, scope: Scope) -> str:
    typed = without_unset(str(document.data.get("name") or ""))
    name = scope.text("COMPOSE_PROJECT_NAME") or typed or scope.findings.folder.name
    return re.sub("[^a-z0-9_-]", "", name.lower()).lstrip("_-")


def _mounts(service: Mapping[str, Any], document: Document, scope: Scope) -> Iterator[docker.Option]:
    volumes = as_mapping(document.data.get("volumes"))
    for entry in as_list(service.get("volumes")):
        if as_mapping(entry).get("type") == "tmpfs":
            yield "--tmpfs", str(entry.get("target"))
            continue
        mount = _joined(entry, "source", "target")
        if is_true(as_mapping(entry).get("read_only")):
            mount += ":ro"
        source, colon, rest = mount.partition(":")
        if source.startswith("~"):
            source = (scope.text("HOME") or "~") + source[1:]
        elif source in volumes:
            volume = as_mapping(volumes[source])
            if not is_true(volume.get("external")):
                source = str(volume.get("name") or f"{_project(document, scope)}_{source}")  # as Compose has named it
        yield "-v", source + colon + rest


def _options(service: Mapping[str, Any]) -> Iterator[docker.Option]:
    for key, value in service.items():
        if key in _FLAGS:
            yield from ((_FLAGS[key], str(entry)) for entry in as_list(value))
        elif key in _PAIRS and isinstance(value, dict):
            joint = ":" if key == "extra_hosts" else "="
            for name, text in value.items():
                yield _PAIRS[key], name if text is None else f"{name}{joint}{text}"
        elif key in _PAIRS:
            yield from ((_PAIRS[key], str(entry)) for entry in as_list(value))
        elif key in _SWITCHES and is_true(value):
            yield f"--{key.replace('_', '-')}", None
    yield from (("-p", _joined(port, "host_ip", "published", "target")) for port in as_list(service.get("ports")))
    yield from (("--device", _joined(device, "source", "target")) for device in as_list(service.get("devices")))
    for name, limit in as_mapping(service.get("ulimits")).items():
        yield "--ulimit", f"{name}={_joined(limit, 'soft', 'hard')}"
    resources = as_mapping(as_mapping(service.get("deploy")).get("resources"))
    for key, flag in (("memory", "--memory"), ("cpus", "--cpus"), ("pids", "--pids-limit")):
        yield from ((flag, str(limit)) for limit in as_list(as_mapping(resources.get("limits")).get(key)))
    for request in (*as_list(as_mapping(resources.get("reservations")).get("devices")), *as_list(service.get("gpus"))):
        ids = [str(device_id).rpartition("=")[2] for device_id in as_list(as_mapping(request).get("device_ids"))]
        yield "--gpus", f'"device={",".join(ids)}"' if ids and ids != ["all"] else "all"


def _joined(entry: Any, *keys: str) -> str:
    """Return the short form of an entry that has a long one."""
    return ":".join(str(entry[key]) for key in keys if entry.get(key)) if isinstance(entry, dict) else str(entry)


def _filled(value: Any, scope: Scope, place: Place) -> Any:
    def fill(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        operator = match[3] or ""
        if not name:
            return "$"
        if "-" in operator and (secret := scope.secret_or_default(name, lambda: _VARIABLE.sub(fill, match[4]))):
            return secret
        text = scope.text(name)
        scope.findings.spend(place, 1 + len(text or "") // 100)
        is_set = bool(without_unset(text or "")) if ":" in operator else text is not None
        takes_operand = operator.endswith("+" if is_set else "-")
        if takes_operand:
            return _VARIABLE.sub(fill, match[4])
        if "+" in operator:
            return ""
        return unset(place, name) if text is None else text

    if isinstance(value, dict):
        return {key: _filled(inner, scope, place) for key, inner in value.items()}
    if isinstance(value, list):
        return [_filled(inner, scope, place) for inner in value]
    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value


def _env_file(text: Word | None, scope: Scope) -> dict[str, str]:
    if text is None:
        return {}
    env = {}
    inner = scope.copy()
    for name, literal, quoted, bare in _ENV_LINE.findall(text):
        env[name] = literal or _filled(re.sub(r'\\(["\\])', r"\1", quoted) or bare.strip(), inner, text.place)
        inner.assign(name, {"0": env[name]})
    return env
