"""What `serve` says once the model is served."""

import json
import os
import shlex
from pathlib import Path

from tidegate.controller.config import DEFAULT_ADMIN_ADDRESS
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.config.schema import locate
from tidegate.controller.processes import key_header
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.engines.flags import values_of

HEADING = "Try it:"


def text(resolved: ResolvedConfig, now: Snapshot, own_command: str, private_folder: Path) -> str:
    """Write the greeting, whose commands work as printed on the machine where the operator has run `serve`."""
    assert now.site is not None
    config = resolved.config
    orders = Orders.of_this_process()
    first = resolved.models[0]
    model = first.model_name or next(reversed(values_of("--served-model-name", config.engine_args)), config.model)
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "What is a tide?"}], "max_tokens": 64})
    endpoint = now.site.endpoint
    if orders:  # the first host's address may be on a cable between the hosts, and its loopback is forwarded
        endpoint = f"{endpoint.partition(':')[0]}://{config.listen.reachable()}"
    curl = [f"curl {shlex.quote(f'{endpoint}/v1/chat/completions')}"]
    if config.gateway.tls:
        curl.append("--insecure")  # the certificate is seldom made out to this address
    if key := key_header.client_key(first.config, resolved.folder, os.environ):
        header_file = orders.key_header if orders else key_header.save(key, private_folder)
        curl.append(f"-H {shlex.quote(f'@{header_file}')}" if header_file else '-H "Authorization: Bearer $API_KEY"')
    curl.append(f"-H 'Content-Type: application/json' -d {shlex.quote(body)}")
    options = _admin_options(resolved, has_operators_files=orders is None)
    if now.tuning:
        commands = ["status", "budget", "events", "logs", f"set chunk_tokens={now.tuning.max_chunk_tokens}", "stop"]
    else:
        of_first = shlex.quote(f"--model={model}")
        commands = ["status", f"budget {of_first}", "events", f"logs {of_first}", "stop"]
    lines = [
        "",
        HEADING,
        f"  {' '.join(curl)}",
        "",
        "Look around, from another terminal:",
        *(f"  {own_command} {command} {shlex.join(options)}".rstrip() for command in commands),
        f"  curl http://{config.metrics.listen.reachable()}/metrics",
        "",
    ]
    return "\n".join(lines)


def _admin_options(resolved: ResolvedConfig, has_operators_files: bool) -> list[str]:
    admin = resolved.config.admin
    options = [] if str(admin.listen) == DEFAULT_ADMIN_ADDRESS else ["--admin", str(admin.listen.reachable())]
    if admin.token_file and has_operators_files:
        options += ["--token-file", str(locate(admin.token_file, resolved.folder))]
    if admin.tls and has_operators_files:
        options += ["--tls-ca", str(locate(admin.tls.cert_file, resolved.folder))]
    return options
