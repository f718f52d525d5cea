"""Bring the running deployment to another config: compare, check all that can be checked, and only then change."""

import copy
import dataclasses
import functools
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tidegate.controller.cluster.actors import has_room
from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.cluster.seating import Seating
from tidegate.controller.config import models
from tidegate.controller.config.changes import Change, changes, with_fixed_keys
from tidegate.controller.config.documents import parse_document
from tidegate.controller.config.engine_parser import parse_engine_args
from tidegate.controller.config.key_checks import has_key
from tidegate.controller.config.loading import bind, parse_config
from tidegate.controller.config.resolved import ResolvedConfig, examine_document
from tidegate.controller.config.schema import locate
from tidegate.controller.config.units import is_loopback
from tidegate.controller.errors import EngineFailure, NotReady, Refusal, TidegateError
from tidegate.controller.fleet.keeper import Keeper
from tidegate.controller.fleet.roster import Roster
from tidegate.controller.fleet.target import Target
from tidegate.controller.processes import kept_config, ports, reserving, rolling, setting_up
from tidegate.controller.processes.family import Family, is_embedded
from tidegate.controller.processes.fit_check import require_fit
from tidegate.controller.processes.hosts import fitting, gateway_copies
from tidegate.controller.processes.hosts import request as hosts
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.processes.model_changes import CHECK_VALID_S, ModelChanges
from tidegate.controller.processes.service import record
from tidegate.controller.replica.parts import Parts
from tidegate.controller.state.commands import Applied, Wanted
from tidegate.controller.tuning.overriding import overriding_pins


class Applying:
    keeper: Keeper  # it is made with this one's first target

    def __init__(
        self,
        running: ResolvedConfig,
        model: str,
        parts: Parts,
        family: Family,
        reservation: Reservation,
        roster: Roster | None = None,
        seating: Seating | None = None,
    ) -> None:
        self._roster = roster or Roster()
        self._seating = seating
        self._running = running
        self._model = model
        self._board = parts.board
        self._commands = parts.commands
        self._family = family
        self._reservation = reservation
        self._pins = parts.pins
        self._secrets = running.secrets
        self._applying = threading.Lock()
        self._checked: tuple[ResolvedConfig, float, tuple[str, ...]] | None = None
        self._model_changes = ModelChanges()
        self._assigned_ports: dict[str, int] = {}  # for the config that is being applied
        self._unkept = ""  # why the service has not got the last config

    def apply(self, wanted: Wanted) -> Applied:
        """Check the config and, unless this is a dry run, put it in force. Any thread may call this."""
        if not self.keeper.has_been_whole or self._commands.stop.is_set():
            raise NotReady("a config can be applied only between the end of the first boot and a stop")
        if not self._applying.acquire(blocking=False):
            raise NotReady("another config is being applied; `tidegate restart` aborts its boot")
        try:
            return self._apply(self._examine(wanted), wanted.dry_run)
        finally:
            self._applying.release()

    def _apply(self, new: ResolvedConfig, dry_run: bool) -> Applied:
        changed = changes(self._running, new)
        if fixed := [str(change) for change in changed if change.is_fixed]:
            raise Refusal(*fixed, "these last as long as the deployment; to change them, stop it and serve again")
        opening = self._opening(new)
        if self._seating:
            return self._apply_models(new, changed, opening, self._seating, dry_run)
        restarts = not all(change.live for change in changed)
        keys = [change.key for change in changed if not change.live]
        lifted = overriding_pins(keys, self._pins.values)
        notes = [*opening, *map(str, lifted)]
        if restarts:
            notes += [*require_fit(new, keys, self._board.snapshot), *self._check(new)]
        if new.config.replicas > 1:
            Launcher(new.of_replica(0), new.model.source).require_room(self._board.snapshot.history.device)
        way = rolling.Way()
        if restarts:
            way = rolling.choose(self._running.config, new.config, functools.partial(self._lack_of_room, new))
        applied = Applied(tuple(changed), restarts, (*notes, *way.notes), way.pauses)
        if dry_run or not changed:
            return applied
        self._checked = None
        self._board.events.add("apply", "; ".join(map(str, (*changed, *lifted))))
        if restarts:
            target = self.target(new, self._fetch(new))
            wanted = dataclasses.replace(target.wanted, extra=way.extra, frees_first=way.frees_first)
            target = Target(target.setup_of, wanted, [pin.knob for pin in lifted])
        else:
            document = _with_whole_paths(new)
            sections = {key: document.get(key) for key in (re.split(r"[.\[]", change.key)[0] for change in changed)}
            kept = dataclasses.replace(self._running, document=self._running.document | sections)  # with its paths
            target = self.target(kept, self._model)
        self._roll_out(target)
        return applied

    def _apply_models(
        self, new: ResolvedConfig, changed: Sequence[Change], notes: Sequence[str], seating: Seating, dry_run: bool
    ) -> Applied:
        device = self._board.snapshot.history.device
        _require_device(new, device)
        reserving.require_seats(new, seating.seats, device)
        plan = self._model_changes.plan(self._running, new, self._roster.others, device)
        applied = Applied(tuple(changed), plan.restarts, (*notes, *plan.notes), plan.pauses)
        if changed and not dry_run:
            self._board.events.add("apply", "; ".join(map(str, changed)))
            self._roll_out(plan.with_lifted_pins(self.target(new, self._model)))
        return applied

    def _roll_out(self, target: Target) -> None:
        self._unkept = ""
        self.keeper.roll_out(target).result()
        if self._unkept:
            raise TidegateError(f"the new config serves, but {self._unkept}")

    def _opening(self, new: ResolvedConfig) -> list[str]:
        """Return a note if the endpoint loses its keys. A recipe cannot name a file of keys, so it may not drop one."""
        running = self._running
        if has_key(new.models[0].config, new.folder) or not has_key(running.models[0].config, running.folder):
            return []
        is_unmentioned = "api_keys_file" not in (new.document.get("gateway") or {})
        if running.config.gateway.api_keys_file and is_unmentioned and not is_loopback(new.config.listen.host):
            raise Refusal(
                f"this would open {new.config.listen} to anyone, since it has no key and no gateway.api_keys_file; "
                "add that to the config (`tidegate import` prints a recipe's), or set it to null to serve with no key"
            )
        return ["the config has no key, so the endpoint will no longer ask for one"]

    def _examine(self, wanted: Wanted) -> ResolvedConfig:
        document = parse_document(wanted.text, "the config")
        if not isinstance(document, dict):
            raise Refusal("a config is a mapping with at least `model: NAME_OR_FOLDER`")
        folder = Path(wanted.folder or self._running.folder)
        if not folder.is_absolute():
            raise Refusal(f"the config's folder must be an absolute path, not {folder}")
        document = bind(document, os.environ)
        self._assigned_ports = ports.kept(parse_config(document), self._running)
        document = ports.filled(document, self._assigned_ports)
        if orders := Orders.of_this_process():
            document = gateway_copies.refresh(document, folder, wanted.files, orders)
            document, folder = self._for_hosts(document, folder, orders)
        new = examine_document(
            with_fixed_keys(document, self._running), folder, wanted.files, self._running.credentials
        )
        self._secrets |= new.secrets
        self._board.events.scrub = self._secrets.scrub
        return new.require_sound()

    def _for_hosts(self, document: Mapping[str, Any], folder: Path, orders: Orders) -> tuple[dict[str, Any], Path]:
        """Fit the document to the hosts. The admin API's files are copies here, under their own names."""
        config = parse_config(dict(document))
        spread = fitting.spread(dict(document), len(orders.addresses))
        if hosts.admin_by_names(config) == hosts.admin_by_names(self._running.config):
            spread["admin"] = self._running.document.get("admin")
        fitted, moved = fitting.fit_to_hosts(spread, str(folder), orders)
        return fitted, Path(moved)

    def _check(self, new: ResolvedConfig) -> tuple[str, ...]:
        """Refuse a config that the nodes or the engine's parser would not take, and return notes."""
        if self._checked and self._checked[0] == new and time.monotonic() < self._checked[1]:
            return self._checked[2]
        history = self._board.snapshot.history
        launcher = Launcher(new.of_replica(0), new.model.source)
        device = history.device
        _require_device(new, device)
        new.require_legal_on(device)
        stays = self._reservation.has_nodes_of(functools.partial(launcher.bundles, device))
        parsed = parse_engine_args(new)
        if parsed.problems:
            raise Refusal(*parsed.problems)
        notes = parsed.notes
        try:
            if stays:
                launcher.inspect(self._reservation.group(new.config.layout, history.generation), device)
            else:
                notes += ("the nodes are checked only once the new workers are placed",)
        except EngineFailure as error:
            notes += (f"the nodes are not checked: {str(error).splitlines()[0]}",)
        self._checked = new, time.monotonic() + CHECK_VALID_S, notes
        return notes

    def _fetch(self, new: ResolvedConfig) -> str:
        """Get the new model while the old engine still serves."""
        if not is_embedded():
            return new.model.source
        return models.fetch(new.model, new.config.engine_args)

    def _lack_of_room(self, new: ResolvedConfig, replica: int) -> str:
        """Say why that replica cannot boot beside those that run, or return an empty text."""
        device = self._board.snapshot.history.device
        try:
            bundles = Launcher(new.of_replica(replica), new.model.source).bundles(device)
        except Refusal as refusal:
            return refusal.problems[0]
        if not has_room(bundles):
            return f"the cluster has no free {'CPUs' if device == 'cpu' else 'GPUs'} for it"
        return self.keeper.lack_of_memory() if device == "cpu" else ""

    def target(self, config: ResolvedConfig, model: str) -> Target:
        device = self._board.snapshot.history.device
        return setting_up.target(config, model, device, functools.partial(self._keep, config, model), self._seating)

    def _keep(self, new: ResolvedConfig, model: str) -> None:
        self._running = new
        self._model = model
        kept_config.replace(self._family, new, model)
        ports.renew(new, self._family.folder, self._assigned_ports)
        try:
            record.keep_config(new, self._family.folder)
        except TidegateError as error:
            self._unkept = f"a reboot will bring an earlier config back: {error}"
            self._board.events.add("warning", self._unkept)


def _require_device(new: ResolvedConfig, device: str) -> None:
    if new.config.device not in (None, device):
        raise Refusal(f"device: {device} -> {new.config.device}; to change it, stop the deployment and serve again")


def _with_whole_paths(resolved: ResolvedConfig) -> dict[str, Any]:
    """Return the document with the gateway's files named so that they mean the same in the running config's folder."""
    document = copy.deepcopy(resolved.document)
    for section, key in gateway_copies.places(document):
        section[key] = str(locate(str(section[key]).strip(), resolved.folder))
    return document
