"""The host's folders that an engine in a container needs: its model, the hub's cache and the kernel caches."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tidegate.workers.runtimes.run_args import Mount, RunArgs

_HUB, _KERNELS = PurePosixPath("/tidegate/hub"), PurePosixPath("/tidegate/kernels")
# The variable that moves each cache, and where it is otherwise. The keeper fills in the container's own folders.
_KERNEL_CACHES = {
    "CUDA_CACHE_PATH": "{home}/.nv/ComputeCache",
    "TRITON_CACHE_DIR": "{home}/.triton/cache",
    "TILELANG_CACHE_DIR": "{home}/.tilelang/cache",
    "TORCHINDUCTOR_CACHE_DIR": "/tmp/torchinductor_root",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TVM_FFI_CACHE_DIR": "{home}/.cache/tvm-ffi",
    "FLASHINFER_WORKSPACE_BASE": "{home}/.cache/flashinfer",
    "VLLM_CACHE_ROOT": "{cache}/vllm",
    "SGLANG_CACHE_DIR": "{home}/.cache/sglang",
    "SGLANG_DG_CACHE_DIR": "{home}/.cache/deep_gemm",
}


@dataclass(frozen=True)
class Storage:
    mounts: tuple[Mount, ...] = ()
    caches: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # by variable: the usual place, and ours


def storage(model: str, args: RunArgs, env: Mapping[str, str], image_id: str) -> Storage:
    """`env` is the engine's. A cache that cannot be made on the host stays in the container."""
    mounts, caches = [in_place(folder, read_only=True) for folder in _model_folders(model, args)], {}
    if stated := env.get("HF_HUB_CACHE") or env.get("HF_HOME"):
        if Path(stated).is_absolute() and os.path.isdir(stated) and not args.mount_over(stated):  # noqa: PTH112
            mounts.append(in_place(Path(stated)))
    else:
        with contextlib.suppress(OSError):
            (hub := Path(os.environ.get("HF_HUB_CACHE") or hub_home() / "hub")).mkdir(parents=True, exist_ok=True)
            mounts.append(Mount(hub.absolute(), _HUB))
            caches["HF_HUB_CACHE"] = ("{hub}/hub", str(_HUB))
    with contextlib.suppress(OSError):
        mounts.append(Mount(_kernel_folder(f"{image_id} {args.last('--user')}"), _KERNELS))
        caches |= {name: (usual, str(_KERNELS / name.lower())) for name, usual in _KERNEL_CACHES.items()}
    return Storage(tuple(mounts), caches)


def in_place(folder: Path, read_only: bool = False) -> Mount:
    return Mount(folder, PurePosixPath(folder), read_only)


def host_model(model: str, args: RunArgs) -> Path | None:
    """The folder that Tidegate mounts, unless the model is on the hub, in the operator's mounts or in the image."""
    ours = Path(model).is_absolute() and not args.mount_over(model) and os.path.isdir(model)  # noqa: PTH112
    return Path(model).resolve() if ours else None


def hub_home() -> Path:
    return Path(os.environ.get("HF_HOME") or _cache_home() / "huggingface").expanduser()


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _model_folders(model: str, args: RunArgs) -> list[Path]:
    """With those that its links lead through, as a snapshot's do in the hub's cache."""
    if (folder := host_model(model, args)) is None:
        return []
    hops = (hop for root, folders, files in os.walk(folder) for name in (*folders, *files) for hop in _hops(root, name))
    found = {folder, *(hop if hop.is_dir() else hop.parent for hop in hops if not args.mount_over(str(hop)))}
    return sorted(own for own in found if found.isdisjoint(own.parents))


def _hops(folder: str, name: str) -> Iterator[Path]:
    path = Path(folder, name)
    while path.is_symlink() and path.exists():  # not in a loop
        yield (path := Path(os.path.normpath(path.parent / path.readlink())))


def _kernel_folder(key: str) -> Path:
    """Any user in the container may write to it. No other user of the host gets to it."""
    (private := _cache_home() / "tidegate/kernels").mkdir(0o700, parents=True, exist_ok=True)
    (folder := private / hashlib.sha256(key.encode()).hexdigest()[:12]).mkdir(exist_ok=True)
    folder.chmod(0o777)
    return folder.absolute()
