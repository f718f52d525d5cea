"""What `serve` says once the model is served."""

import json
import os
import shlex

from tidegate.controller.config import DEFAULT_ADMIN_ADDRESS
from tidegate.controller.config.schema import Config
from tidegate.controller.processes.hosts.orders import ORDERS_VARIABLE
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.engines.flags import values_of


def text(config: Config, now: Snapshot, own_command: str) -> str:
    assert now.site is not None and now.tuning is not None
    model = next(reversed(values_of("--served-model-name", config.engine_args)), config.model)
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "What is a tide?"}], "max_tokens": 64})
    admin = "" if str(config.admin.listen) == DEFAULT_ADMIN_ADDRESS else f" --admin {config.admin.listen.reachable()}"
    # The first host's address may be on a cable between the hosts, and its loopback is forwarded.
    endpoint = f"http://{config.listen.reachable()}" if ORDERS_VARIABLE in os.environ else now.site.endpoint
    chunk_tokens = now.tuning.max_chunk_tokens
    commands = ("status", "budget", "events", "logs", f"set chunk_tokens={chunk_tokens}", "stop")
    lines = [
        "",
        "Try it:",
        f"  curl {endpoint}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}",
        "",
        "Look around, from another terminal:",
        *(f"  {own_command} {command}{admin}" for command in commands),
        f"  curl http://{config.metrics.listen.reachable()}/metrics",
        "",
    ]
    return "\n".join(lines)
