"""The host's folders that an engine in a container needs: its model, the hub's cache and the kernel caches."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tidegate.workers.runtimes.run_args import Mount, RunArgs

_HUB, _TOKEN, _KERNELS = (PurePosixPath("/tidegate", name) for name in ("hub", "token", "kernels"))
# The variable that moves each cache, and where it may be otherwise. The container's init fills in its own folders.
_KERNEL_CACHES = {
    "VLLM_CACHE_ROOT": "{cache}/vllm",
    "SGLANG_CACHE_DIR": "{sglang}",
    "SGLANG_DG_CACHE_DIR": "{home}/.cache/deep_gemm {sglang}",
    "CUDA_CACHE_PATH": "{home}/.nv/ComputeCache {sglang}",
    "TRITON_CACHE_DIR": "{home}/.triton/cache {sglang}",
    "TILELANG_CACHE_DIR": "{home}/.tilelang/cache {sglang}",
    "TORCHINDUCTOR_CACHE_DIR": "/tmp/torchinductor_root {sglang}",
    "FLASHINFER_WORKSPACE_BASE": "{home}/.cache/flashinfer {sglang}",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TVM_FFI_CACHE_DIR": "{home}/.cache/tvm-ffi",
}


class Cache(NamedTuple):
    """The init points a variable at `ours`, unless one of the usual places has files or is in a mount."""

    usual: str
    ours: str
    access: int = os.W_OK  # that the container's user must have to it
    part: str = ""  # only this one of a usual place counts


@dataclass(frozen=True)
class Storage:
    mounts: tuple[Mount, ...] = ()
    caches: Mapping[str, Cache] = field(default_factory=dict)  # by variable


def storage(model: str, args: RunArgs, env: Mapping[str, str], image_id: str) -> Storage:
    """`env` is the engine's. A cache that cannot be made on the host stays in the container."""
    mounts = _model_mounts(model, args)
    caches = {}
    stated = stated_hub_folders(env)
    home = _users_hub_home()
    mounts += [in_place(Path(folder)) for folder in stated if host_folder(folder, args)]
    with contextlib.suppress(OSError):
        if not stated:
            hub = users_hub_cache()
            hub.mkdir(parents=True, exist_ok=True)
            part = "" if Path(model).is_absolute() else f"models--{model.replace('/', '--')}"
            mounts.append(Mount(hub, _HUB))
            access = os.R_OK if part and (hub / part).exists() else os.W_OK
            caches["HF_HUB_CACHE"] = Cache("{hub}/hub", str(_HUB), access, part)
        if not env.get("HF_HOME") and (home / "token").is_file():
            mounts.append(Mount(home / "token", _TOKEN, read_only=True))
            caches["HF_TOKEN_PATH"] = Cache("{hub}/token", str(_TOKEN), os.R_OK)
    with contextlib.suppress(OSError):
        mounts.append(Mount(_kernel_folder(f"{image_id} {args.last('--user')}"), _KERNELS))
        caches |= {name: Cache(usual, str(_KERNELS / name.lower())) for name, usual in _KERNEL_CACHES.items()}
    return Storage(tuple(mounts), caches)


def stated_hub_folders(env: Mapping[str, str]) -> list[str]:
    """Return those that the engine's variables name. `XDG_CACHE_HOME` names one if the host has such a folder in it."""
    folders = [env.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")]
    cache = env.get("XDG_CACHE_HOME")
    if cache and not env.get("HF_HOME") and os.access(f"{cache}/huggingface", os.F_OK):
        folders.append(f"{cache}/huggingface")
    return list(dict.fromkeys(filter(None, folders)))


def users_hub_cache() -> Path:
    stated = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return _users_hub_home() / Path(stated or "hub").expanduser()


def in_place(folder: Path, read_only: bool = False) -> Mount:
    return Mount(folder, PurePosixPath(folder), read_only)


def host_folder(path: str, args: RunArgs) -> Path | None:
    """Return the real folder, unless that path is a name on the hub, in the operator's mounts, or only in the image."""
    ours = Path(path).is_absolute() and not args.mount_over(path) and os.path.isdir(path)  # noqa: PTH112
    return Path(path).resolve() if ours else None


def _users_hub_home() -> Path:
    return Path(os.environ.get("HF_HOME") or _cache_home() / "huggingface").expanduser().absolute()


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _model_mounts(model: str, args: RunArgs) -> list[Mount]:
    """Mount the model's folder and what its links point to, as a snapshot's do in the hub's cache."""
    if (folder := host_folder(model, args)) is None:
        return []
    paths = (Path(root, name) for root, folders, files in os.walk(folder) for name in (*folders, *files))
    links = (path for path in paths if path.is_symlink() and path.exists())
    targets = {Path(os.path.normpath(link.parent / link.readlink())) for link in links}
    outside = (path for path in targets if not (path.is_relative_to(folder) or args.mount_over(str(path))))
    return [Mount(path.resolve(), PurePosixPath(path), read_only=True) for path in (folder, *sorted(outside))]


def _kernel_folder(key: str) -> Path:
    """Any user in the container may write to it. No other user of the host gets to it."""
    private = _cache_home() / "tidegate/kernels"
    private.mkdir(0o700, parents=True, exist_ok=True)
    private.chmod(0o700)  # it may have been there, and another user could plant a kernel below
    folder = private / hashlib.sha256(key.encode()).hexdigest()[:12]
    for path in (folder, *(folder / name.lower() for name in _KERNEL_CACHES)):
        path.mkdir(exist_ok=True)
        path.chmod(0o777)
    return folder.absolute()
