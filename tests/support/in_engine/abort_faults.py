"""An adapter for either engine, on Starlette's router and on the scheduler's module.

With a file `deaf` in FAULT_FOLDER, no handler learns of a disconnect. A file `stubborn` has seconds: the scheduler
drops the aborts of a request for that long from the first one.
"""

import asyncio
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["FAULT_FOLDER"])
first_aborted_at = {}


def deafen(router):
    route = router.__call__

    async def faulty_route(self, scope, receive, send):
        async def faulty_receive():
            message = await receive()
            if message["type"] == "http.disconnect" and (FOLDER / "deaf").exists():
                await asyncio.Event().wait()
            return message

        await route(self, scope, faulty_receive, send)

    router.__call__ = faulty_route


def is_dropped(request_id):
    try:
        stubborn_s = float((FOLDER / "stubborn").read_text())
    except FileNotFoundError:
        return False
    return time.monotonic() < first_aborted_at.setdefault(request_id, time.monotonic()) + stubborn_s


def install(module):
    if module.__name__ == "starlette.routing":
        deafen(module.Router)
    elif module.__name__.startswith("sglang"):
        abort = module.Scheduler.abort_request
        module.Scheduler.abort_request = lambda self, asked: None if is_dropped(asked.rid) else abort(self, asked)
    else:
        abort = module.EngineCore.abort_requests
        module.EngineCore.abort_requests = lambda self, ids: abort(self, [one for one in ids if not is_dropped(one)])
