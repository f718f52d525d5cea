"""The controller's process. If it ends without telling a status, it has crashed, and the agent starts another."""

import contextlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from tidegate.controller.config.resolved import ResolvedConfig, examine, examine_document
from tidegate.controller.config.source import Source
from tidegate.controller.errors import TidegateError
from tidegate.controller.processes import greeting, kept_config, ports
from tidegate.controller.processes.family import Family
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.processes.service.record import Service, keep_models
from tidegate.controller.processes.serving import serve
from tidegate.controller.state.events import EventLog
from tidegate.workers.spec import LaunchError


def main(family: Family, facts: str, own_command: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to take down
    events = EventLog(lambda event: _say(str(event)))
    try:
        resolved = _resolve(family)
        events.scrub = resolved.secrets.scrub
        serve(
            resolved,
            family,
            json.loads(facts),
            events,
            lambda now: _say(greeting.text(resolved, now, own_command, family.folder)),
        )
        events.add("stopped", "nothing is left running")
        status = 0
    except (TidegateError, LaunchError) as error:
        events.add("error", str(error), is_shown=False)
        _say(events.scrub(f"error: {error}"), error=True)
        status = error.exit_status if isinstance(error, TidegateError) else 1
    except Exception:
        events.add("error", traceback.format_exc(), is_shown=False)
        _say(events.scrub(traceback.format_exc()), error=True)
        return 1
    family.tell(status=status)
    return status


def _resolve(family: Family) -> ResolvedConfig:
    if kept := kept_config.load(family.folder):
        return kept
    orders = Orders.of_this_process()
    if service := Service.of_this_process():
        resolved = service.examine(family.folder)
        if resolved.entries:
            keep_models(resolved)
    elif orders:
        resolved = examine_document(orders.document, Path(orders.folder))
    else:
        resolved = examine(Source.take_from_env(), _note)
    resolved.require_sound()
    if orders:  # the command has chosen the ports
        ports.renew(resolved, family.folder, orders.assigned_ports)
    else:
        resolved = ports.assign(resolved, family.folder, _note)
    kept_config.save(family, resolved)
    return resolved


def _note(sentence: str) -> None:
    _say(f"Note: {sentence}")


def _say(text: str, error: bool = False) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # a closed terminal or a full disk must not cut anything short
        print(text, file=sys.stderr if error else sys.stdout, flush=True)


if __name__ == "__main__":
    folder, news, stdin, *arguments = sys.argv[1:]
    os.dup2(int(stdin), 0)
    os._exit(main(Family(Path(folder), int(news)), *arguments))  # an API call may still wait on a lost worker
