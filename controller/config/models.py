"""Find a model, in a folder or on the Hugging Face hub."""

import functools
import json
import os
import posixpath
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path

from tidegate.controller.config import hub
from tidegate.controller.config.schema import Config, locate
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.flags import loads_its_own_way
from tidegate.workers.engines.looking import last_value
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.runtimes.container import ImagePython, passed_env
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.spec import ContainerSpec, LaunchError

MAX_CONFIG_BYTES = 64 << 20  # a quantised model may list every one of its tensors
_PRINT_FILE = "import sys; print(open(sys.argv[1], 'rb').read(int(sys.argv[2])).hex())"


@dataclass(frozen=True)
class Model:
    source: str  # a hub name or an absolute folder, which may be one in the container
    shape: ModelShape
    revision: str | None = None
    contained: bool = False  # then its engine downloads it, into whichever cache the container has
    hub_envs: tuple[dict[str, str], ...] = field(default=({},), repr=False)  # what the config sets for the hub
    base: str = "."  # where relative paths in those start


def model_of(config: Config, base: Path) -> Model:
    name = config.model
    folder = locate(name, base)
    if container := config.container_spec:
        args = read_args(container.args, base)
        inside = posixpath.normpath(posixpath.join(args.last("--workdir") or "", name))
        on_host = args.on_host(inside)
        if on_host and os.path.isfile(on_host / "config.json"):  # noqa: PTH113 (as below)
            return Model(inside, _read_shape(on_host / "config.json"))
        if name.startswith("/") and (args.mount_over(name) or not os.path.isdir(name)):  # noqa: PTH112
            return Model(inside, _shape_in_image(container, config, base, inside, on_host))
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return Model(str(folder), _read_shape(folder / "config.json"), contained=container is not None)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Refusal(f"model: there is no folder {folder}")
    envs = hub.stated_variables(config, base)
    try:
        shape = _shape(hub.read_config(config, base, envs).encode(), f"config.json of {name}")
    except hub.HubError as error:
        raise Refusal(f"model: there is no folder {folder}, and the hub gave no {name}: {error}") from error
    return Model(name, shape, last_value("--revision", config.engine_args), container is not None, envs, str(base))


def fetch(model: Model, engine_args: Sequence[str]) -> str:
    """Download a hub model into the cache of each node's engine, and return what to hand them."""
    if Path(model.source).is_absolute() or model.contained or loads_its_own_way(engine_args):
        return model.source
    try:
        folders = {hub.download(model.source, model.revision, Path(model.base), env) for env in model.hub_envs}
    except hub.HubError as error:
        raise Refusal(f"model: cannot download {model.source}: {error}") from error
    folder, *others = folders
    is_usable = not others and any(Path(folder).glob("*.safetensors"))  # the engine knows the other formats
    return folder if is_usable else model.source


class Download:
    """A `fetch` that the replicas of one model share. One that has failed is tried again for the next who asks."""

    def __init__(self, model: Model, engine_args: Sequence[str]) -> None:
        self._fetch = functools.partial(fetch, model, engine_args)
        self._starting = threading.Lock()
        self._outcome: Future[str] | None = None

    def result(self, check_stop: Callable[[], None]) -> str:
        with self._starting:
            if self._outcome is None or (self._outcome.done() and self._outcome.exception()):
                self._outcome = Future()
                threading.Thread(target=self._run, args=(self._outcome,), name="download", daemon=True).start()
            outcome = self._outcome
        while not wait([outcome], timeout=1).done:
            check_stop()
        return outcome.result()

    def _run(self, outcome: "Future[str]") -> None:
        try:
            outcome.set_result(self._fetch())
        except Exception as error:
            outcome.set_exception(error)


def _shape_in_image(
    container: ContainerSpec, config: Config, base: Path, folder: str, on_host: Path | None
) -> ModelShape:
    path = f"{folder}/config.json"
    absent = f"model: this machine has no {on_host or folder}/config.json"
    if on_host and not os.path.lexists(on_host) and os.access(on_host.parent, os.X_OK):  # Docker would create it
        raise Refusal(f"{absent}, which container.args mount as {path}")
    try:
        image = ImagePython(container, config.python, "cpu", passed_env(container, base) | config.env, base)
        done = image.run(["-Sc", _PRINT_FILE, path, str(MAX_CONFIG_BYTES)])
    except LaunchError as error:
        raise Refusal(f"{absent}, and cannot look inside the image: {error}") from error
    if done.returncode:
        raise Refusal(f"{absent}, and {container.image} has no {path} that it can read")
    return _shape(bytes.fromhex(done.stdout.removesuffix("\n").rpartition("\n")[2]), f"{path} in {container.image}")


def _read_shape(path: Path) -> ModelShape:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise Refusal(f"model: {path}: it is larger than the limit of 64 MiB")
        return _shape(path.read_bytes(), str(path))
    except OSError as error:
        raise Refusal(f"model: {path}: {error.strerror}") from error


def _shape(text: bytes, where: str) -> ModelShape:
    try:
        config = json.loads(text)
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        return ModelShape.from_config(config)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"model: {where}: {error}") from error
