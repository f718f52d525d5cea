"""The flags for `docker run` or `podman run`: what an engine needs, with the operator's own on top. Pure."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tidegate.workers.runtimes.clients import Client
from tidegate.workers.runtimes.run_args import Mount, Option, RunArgs, fields, joined

VISIBLE = "CUDA_VISIBLE_DEVICES"
CHOSEN = "NVIDIA_VISIBLE_DEVICES"
_CDI = "nvidia.com/gpu="
_INFINIBAND = "/dev/infiniband"
# The runtime itself reads these. All other variables go over the lifeline, where no process list shows them.
_FOR_THE_RUNTIME = ("PATH", CHOSEN, "NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_DISABLE_REQUIRE")


@dataclass(frozen=True)
class Node:
    gpus: tuple[str, ...] | None  # those that Ray gave this worker; None is all, and empty for a CPU engine
    infiniband: bool
    memory_bytes: int
    hard_limits: Mapping[str, int]  # by the name in `--ulimit`; -1 is none


def run_flags(client: Client, node: Node, args: RunArgs, env: Mapping[str, str], mounts: Sequence[Mount]) -> list[str]:
    taken = {mount.target for mount in args.mounts}
    options = [
        *_defaults(node, args),
        *_gpus(client, node, args, env),
        *(_bind(mount) for mount in mounts if mount.target not in taken),
        *(Option("--env", f"{name}={env[name]}") for name in _FOR_THE_RUNTIME if name in env),
        *(option for option in args.options if option.flag not in ("--env", "--env-file", "--gpus")),
    ]
    if args.last("--ipc") == "host":  # Docker ignores the size then, and Podman refuses it
        options = [option for option in options if option.flag != "--shm-size"]
    if not args.last("--log-driver"):  # Docker refuses options for a log that it does not keep
        options = [option for option in options if option.flag != "--log-opt"]
    if not client.raises_limits:
        options = [_within(option, node.hard_limits) if option.flag == "--ulimit" else option for option in options]
    return ["--rm", "--pull=never", "--network=host", *map(str, options)]


def gpu_env(node: Node, args: RunArgs, env: Mapping[str, str]) -> dict[str, str]:
    """Tell a container that has all the GPUs which are this worker's. In any other, they are numbered anew."""
    wanted = _wanted_gpus(node, args, env)
    if wanted == ["all"]:
        return {VISIBLE: ",".join(node.gpus)} if node.gpus else {}
    if wanted and _privileged(args) and node.gpus != ():
        return {VISIBLE: ",".join(wanted)}
    return {}


def named_gpus(args: RunArgs | None, env: Mapping[str, str]) -> list[str]:
    """Return the host's GPUs that the operator has chosen, by rank. Without `args`, there is no container."""
    if args is not None:
        env = {**args.variables, **env}
    visible = list(filter(None, env.get(VISIBLE, "").replace(" ", "").split(",")))
    given = [] if args is None else _named_for_the_runtime(args, env)
    if args is None or given in ([], ["all"]):
        return visible
    if _privileged(args):  # it has them all, under the host's numbers
        return visible or given
    if all(gpu.isdecimal() for gpu in given):  # it numbers its own anew, in the host's order
        given = sorted(given, key=int)
    by_number = {str(number): gpu for number, gpu in enumerate(given)}
    return [by_number.get(gpu, gpu) for gpu in visible] or given


def _defaults(node: Node, args: RunArgs) -> Iterator[Option]:
    def lacks(flag: str, start: str = "") -> bool:
        return not any(value.startswith(start) for value in args.values(flag))

    single = {
        "--pids-limit": "-1",  # Podman's own limit counts threads
        "--cgroupns": "host",  # or the ranks would not see the limits of the cgroups above theirs
        "--log-driver": "none",  # the worker keeps the log, without secrets
    }
    yield from (Option(flag, value) for flag, value in single.items() if lacks(flag))
    has_private_shm = args.last("--ipc") in (None, "private", "shareable") and not args.mount_over("/dev/shm")
    if has_private_shm and lacks("--shm-size"):
        yield Option("--shm-size", str(node.memory_bytes))  # only what is used counts
    if lacks("--ulimit", "memlock="):
        yield Option("--ulimit", "memlock=-1:-1")
    if lacks("--cap-drop") and not _privileged(args):
        yield Option("--cap-add", "IPC_LOCK")
    if lacks("--security-opt", "label"):
        yield Option("--security-opt", "label=disable")  # SELinux would bar the mounts and the link
    if node.infiniband and lacks("--device", _INFINIBAND) and not _privileged(args):
        yield Option("--device", _INFINIBAND)


def _privileged(args: RunArgs) -> bool:
    return args.last("--privileged") == "true"


def _gpus(client: Client, node: Node, args: RunArgs, env: Mapping[str, str]) -> list[Option]:
    if node.gpus == () or _by_cdi(args):
        return []
    wanted = _wanted_gpus(node, args, env)
    if client.podman:
        return [Option("--device", _CDI + gpu) for gpu in wanted]
    request = ["all" if wanted == ["all"] else f"device={','.join(wanted)}"]
    others = [part for part in fields(args.last("--gpus") or "") if re.match("capabilities=|driver=|options=", part)]
    return [Option("--gpus", joined([*request, *others]))]


def _by_cdi(args: RunArgs) -> list[str]:
    return [device.removeprefix(_CDI) for device in args.values("--device") if device.startswith(_CDI)]


def _named_for_the_runtime(args: RunArgs, env: Mapping[str, str]) -> list[str]:
    asked = ",".join(fields(args.last("--gpus") or ""))
    if chosen := _by_cdi(args):
        return chosen
    if named := re.search(r"device=(.+?)(,\w+=|$)", asked):
        return named[1].split(",")
    if env.get(CHOSEN, "void") not in ("", "void", "none"):
        return env[CHOSEN].split(",")
    return []


def _wanted_gpus(node: Node, args: RunArgs, env: Mapping[str, str]) -> list[str]:
    if named := _named_for_the_runtime(args, env):
        return named
    # The operator's CUDA_VISIBLE_DEVICES counts as the host does. So does a privileged container, which has them all.
    if node.gpus is None or "all" in (args.last("--gpus") or "") or VISIBLE in env or _privileged(args):
        return ["all"]
    return list(node.gpus)


def _bind(mount: Mount) -> Option:
    parts = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
    if mount.read_only:
        parts.append("readonly")
    return Option("--mount", joined(parts))


def _within(option: Option, hard_limits: Mapping[str, int]) -> Option:
    """Lower a `--ulimit` to the hard limit, since a runtime that cannot raise a limit starts no container."""
    match = re.fullmatch(r"(\w+)=(-1|\d+)(?::(-1|\d+))?", option.value or "")
    if not match:
        return option
    name, soft, hard = match.groups()
    most = hard_limits.get(name, -1)
    if most < 0:
        return option
    soft, hard = (most if int(limit) < 0 else min(int(limit), most) for limit in (soft, hard or soft))
    return Option(option.flag, f"{name}={soft}:{hard}")
