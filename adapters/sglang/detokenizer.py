"""A heartbeat from SGLang's detokenizer. No answer leaves without it, and the ranks would never notice it freeze."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.messages import Heartbeat
from tidegate.adapters.sglang import targets

BEAT_EVERY_S = 0.5


class Detokenizer:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._busy_since: float | None = None

    def hooks(self) -> Hooks:
        return {targets.DETOKENIZER_DISPATCH: self._init_dispatcher}

    def _init_dispatcher(self, original: Callable[..., None], manager: Any) -> None:
        original(manager)
        dispatch = manager._request_dispatcher

        def timed(message: Any) -> Any:
            self._busy_since = time.monotonic()
            try:
                return dispatch(message)
            finally:
                self._busy_since = None

        manager._request_dispatcher = timed
        threading.Thread(target=self._beat, name="tidegate-heartbeat", daemon=True).start()

    def _beat(self) -> None:
        with contextlib.suppress(OSError), contextlib.closing(self._stack.connect()) as link:
            while True:
                busy_s = 0 if (since := self._busy_since) is None else time.monotonic() - since
                with contextlib.suppress(TimeoutError):  # the worker is frozen, and may wake
                    link.send(Heartbeat(f"the detokenizer (pid {os.getpid()})", busy_s))
                time.sleep(BEAT_EVERY_S)
