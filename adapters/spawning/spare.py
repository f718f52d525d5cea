"""A spare interpreter does a child's imports ahead of time, and becomes that child if they would have gone alike."""

import contextlib
import ctypes
import importlib
import os
import resource
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from tidegate.adapters.patching.hooks import Target
from tidegate.adapters.spawning.messages import MOST_DESCRIPTORS, Handover, Preparation, receive, send
from tidegate.adapters.spawning.parent import Spares

UNCLAIMED_TIMEOUT_S = 120
# Python cannot see who reads these: the interpreter, and libraries as they load.
NATIVE_PREFIXES = (
    *("GLIBC_", "MALLOC_", "PYTHON", "LC_", "LANG", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "CUDA_", "HIP_", "ROCR_", "TORCH_", "PYTORCH_"),
)
_THREAD_ATTRIBUTES_BYTES = 256  # more than a pthread_attr_t has on any platform
_READ_VARIABLE = Target("os", "_Environ.__getitem__", ("self", "key"))


def main() -> None:
    link = socket.socket(fileno=_move_up(int(sys.argv[1])))
    reserved = _reserve_descriptors()
    preparation: Preparation = receive(link)[0]
    if preparation.child.children:
        Spares(preparation.child.children, preparation.main_module, preparation.argv)
    env_at_start, cores = dict(os.environ), os.sched_getaffinity(0)
    try:
        with _recording_reads() as read_names:
            spawn.prepare({"sys_argv": list(preparation.argv), "init_main_from_name": preparation.main_module})
            for module in preparation.child.modules:
                importlib.import_module(module)
        link.settimeout(UNCLAIMED_TIMEOUT_S)
        handover, descriptors = receive(link)
    except BaseException:  # if the imports have failed, the engine's own child will say so
        os._exit(1)
    changes = changed_variables(env_at_start, os.environ, handover.env)
    decisive_names = {name for name in changes if name in read_names or name.startswith(NATIVE_PREFIXES)}
    decisive_names |= {name for name, _ in _for_the_loader(env_at_start) ^ _for_the_loader(handover.env)}
    objection = _objection(handover, sorted(decisive_names), cores, reserved)
    send(link, objection)
    link.close()
    if objection:
        os._exit(0)
    _inherit_descriptors(dict(zip(handover.descriptors, descriptors, strict=True)), reserved)
    _inherit_limits(handover.limits)
    for name, value in changes.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    flag, program, *arguments = handover.words
    sys.argv = [flag, *arguments]
    exec(program, {})


def changed_variables(
    at_start: Mapping[str, str], after_imports: Mapping[str, str], parents: Mapping[str, str]
) -> dict[str, str | None]:
    """Return what the parent has set or removed, apart from what the same imports have done in both processes."""
    names = at_start.keys() | parents.keys()
    return {
        name: parents.get(name)
        for name in names
        if parents.get(name) not in (at_start.get(name), after_imports.get(name))
    }


def _for_the_loader(env: Mapping[str, str]) -> set[tuple[str, str]]:
    """The loader reads these only as a process starts, so it does not help that the spare's imports set them too.

    OpenCV's import adds a folder to the path that has no libraries.
    """
    folders = env.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if folder and any(Path(folder).glob("*.so*")))
    return {item for item in {**env, "LD_LIBRARY_PATH": path}.items() if item[0].startswith("LD_")}


def _objection(handover: Handover, decisive_names: Sequence[str], cores: set[int], reserved: set[int]) -> str | None:
    if decisive_names:
        return f"the engine has changed {', '.join(decisive_names)}"
    if handover.cores != cores:
        return "the engine has chosen other cores"
    if not set(handover.descriptors) <= {0, 1, 2, *reserved}:
        return "the engine has too many files open"
    return None


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    names = set[str]()

    def read(original: Any, environ: Any, key: str | bytes) -> Any:
        names.add(os.fsdecode(key))
        return original(environ, key)

    undo = _READ_VARIABLE.wrap(read)
    try:
        yield names
    finally:
        undo()


def _move_up(descriptor: int) -> int:
    moved = os.dup2(descriptor, MOST_DESCRIPTORS, inheritable=False)
    os.close(descriptor)
    return moved


def _reserve_descriptors() -> set[int]:
    """The child's pickle names descriptors by their numbers in the parent, so the imports must not take those."""
    reserved = set[int]()
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) < MOST_DESCRIPTORS:
        reserved.add(descriptor)
    os.close(descriptor)
    return reserved


def _inherit_descriptors(received: Mapping[int, int], reserved: set[int]) -> None:
    for number, descriptor in received.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number in reserved - received.keys():
        os.close(number)


def _inherit_limits(limits: Mapping[int, tuple[int, int]]) -> None:
    stack_bytes = limits[resource.RLIMIT_STACK][0]
    if stack_bytes not in (resource.getrlimit(resource.RLIMIT_STACK)[0], resource.RLIM_INFINITY):
        _set_thread_stacks(stack_bytes)
    for kind, limit in limits.items():
        if limit != resource.getrlimit(kind):
            resource.setrlimit(kind, limit)


def _set_thread_stacks(size_bytes: int) -> None:
    """libc takes the size of threads' stacks from the limit only as a process starts."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(_THREAD_ATTRIBUTES_BYTES)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size_bytes))
    libc.pthread_setattr_default_np(attributes)
