"""Tell an engine whose insides are not what the hooks took them for from a mistake of Tidegate's own."""

import sys
import traceback
from pathlib import Path
from types import FrameType

_ADAPTERS = Path(__file__).parents[1]
_ENGINE_FOLDERS = (_ADAPTERS / "sglang", _ADAPTERS / "vllm", _ADAPTERS / "patching")
_KINDS = (AttributeError, TypeError, ImportError, NotImplementedError)


def points_to_a_fork(error: BaseException) -> bool:
    """An error that is raised in code which never touches the engine is ours, and fewer levers would only hide it."""
    frames = traceback.walk_tb(error.__traceback__)
    callers = [frame for frame, _ in frames if not _is_standard_library(frame)]
    if not isinstance(error, _KINDS) or not callers:
        return False
    raised_in = Path(callers[-1].f_code.co_filename)
    return not raised_in.is_relative_to(_ADAPTERS) or any(map(raised_in.is_relative_to, _ENGINE_FOLDERS))


def _is_standard_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
