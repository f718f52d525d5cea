"""Tell an engine whose insides are not what the hooks took them for from a mistake of Tidegate's own."""

import traceback
from pathlib import Path

_ADAPTERS = Path(__file__).parents[1]
_ENGINE_FOLDERS = (_ADAPTERS / "sglang", _ADAPTERS / "vllm", _ADAPTERS / "patching")
_KINDS = (AttributeError, TypeError, ImportError, NotImplementedError)


def points_to_a_fork(error: BaseException) -> bool:
    """An error that is raised in code which never touches the engine is ours, and fewer levers would only hide it."""
    frames = traceback.extract_tb(error.__traceback__)
    if not isinstance(error, _KINDS) or not frames:
        return False
    raised_in = Path(frames[-1].filename)
    return not raised_in.is_relative_to(_ADAPTERS) or any(map(raised_in.is_relative_to, _ENGINE_FOLDERS))
