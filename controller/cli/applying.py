"""`tidegate apply`."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin.client import Target, Unreachable, admin_client, as_json
from tidegate.controller.cli import remote, render
from tidegate.controller.cli.finding import Admin, Name, admin_address
from tidegate.controller.cli.sources import Arguments, ConfigOrModel, Service, source_of
from tidegate.controller.errors import Refusal, TidegateError

if TYPE_CHECKING:
    from tidegate.controller.config.schema import Config

CHECK_TIMEOUT_S = 900


def apply(
    config_or_model: ConfigOrModel,
    arguments: Arguments = None,
    service: Service = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the difference and check it, and stop.")] = False,
    name: Name = None,
    admin: Admin = None,
    token_file: remote.TokenFile = None,
    tls_ca: remote.TlsCa = None,
    json_output: render.JsonFlag = False,
) -> None:
    """Bring the running deployment to this config. If that does not boot, go back to the last one that did."""
    from tidegate.controller.config.loading import load_config

    source = source_of(config_or_model, service, arguments)
    config, folder, document = load_config(source, lambda note: print(f"Note: {note}", file=sys.stderr))
    target = Target(admin_address(admin, name, config.deployment_name), token_file, tls_ca)
    request = _request(config, folder, document, target.address)
    with admin_client(target) as client:
        result = as_json(client.Apply(request, timeout=CHECK_TIMEOUT_S))
    if not json_output:
        print(render.changes(result), flush=True)
    if result["changes"] and not dry_run:
        request.dry_run = False
        result = _follow(target, request, show=not json_output)
        if not json_output:
            has_new_generation = result["restarts"] and not document.get("models")
            print(f"Applied. Generation {result['generation']} serves." if has_new_generation else "Applied.")
    if json_output:
        print(json.dumps(result, indent=2))


def _request(config: "Config", folder: Path, document: dict[str, Any], admin: str) -> pb.ApplyRequest:
    from tidegate.controller.config.documents import read_file
    from tidegate.controller.config.loading import parse_entries
    from tidegate.controller.config.schema import locate
    from tidegate.controller.processes.hosts import gateway_copies

    files = {
        adapter.file: read_file(locate(adapter.file, folder), f"adapters[{index}].file")
        for model in [own for _, own in parse_entries(document)] or [config]
        for index, adapter in enumerate(model.adapters)
    }
    for section, key in gateway_copies.places(document):  # under --hosts the controller has only copies of these
        path = str(section[key]).strip()
        files |= gateway_copies.read({path: locate(path, folder)})
    gateway_copies.announce(admin, gateway_copies.originals(document, folder))
    try:
        return pb.ApplyRequest(config=json.dumps(document), folder=str(folder), files=files, dry_run=True)
    except UnicodeError:
        raise Refusal("the names of the config's folder and of its adapters must be UTF-8") from None


def _follow(target: Target, request: pb.ApplyRequest, show: bool) -> dict[str, Any]:
    """Apply the config and show its progress. This needs no deadline, since the controller has one for each phase."""
    shown = ""
    try:
        with admin_client(target) as client:
            call = client.Apply.future(request)
            while not call.done():
                status = client.GetStatus(pb.GetStatusRequest(), timeout=remote.READ_TIMEOUT_S)
                progress = status.rollout if status.state == pb.STATE_READY else status.detail
                if show and progress not in ("", shown):
                    shown = progress
                    print(shown, flush=True)
                time.sleep(remote.POLL_S / 4)
            return as_json(call.result())
    except Unreachable:
        raise TidegateError(
            "the controller has ended. The next one serves the last config that booted; "
            "`tidegate apply --dry-run` shows whether that is this one"
        ) from None
