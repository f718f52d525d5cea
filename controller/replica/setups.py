"""Which config is in force: the last one that booted, or a new one on trial."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace

from tidegate.controller.boot.settings import BootSettings
from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.config.changes import Revision
from tidegate.controller.config.entries import Listing
from tidegate.controller.errors import TidegateError
from tidegate.controller.replica.gateway_files import GatewayFiles
from tidegate.controller.replica.handover import Handover, LaunchSettings
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.watch import Timeouts
from tidegate.controller.state.snapshot import Identity
from tidegate.controller.tuning.settings import TuningSettings
from tidegate.workers.gateway.directions import Bounds
from tidegate.workers.spec import Address


@dataclass(frozen=True)
class Setup:
    """All that a controller takes from one config."""

    identity: Identity
    launcher: Launcher
    launch: LaunchSettings
    boot: BootSettings
    tuning: TuningSettings
    timeouts: Timeouts
    gateway: Address | None
    bounds: Bounds
    gateway_files: GatewayFiles
    config_id: str  # it differs between any two configs
    revision: Revision
    keep: Callable[[], None]  # makes it the config of the next controller
    standby: bool | None = None  # None is auto
    # These are only under `models`.
    listing: Listing | None = None
    engine_names: tuple[str, ...] = ()


class Setups:
    """For one change at a time. The supervisor's thread calls all but `change_live` and `try_out`."""

    def __init__(self, first: Setup, parts: Parts, handover: Handover) -> None:
        self.current = self._good = self._wanted = first
        self._parts = parts
        self._handover = handover
        self._outcome: Future[None] | None = None
        self._cause = ""  # why the trial has ended
        self._lifted_pins: Collection[str] = ()
        self._pins_before = parts.pins.values

    @property
    def confirmed(self) -> Setup:
        """The last config that has booted, or else the first."""
        return self._good

    @property
    def wanted(self) -> Setup:
        """The config that waits for its trial, once `commands.change` is set."""
        return self._wanted

    @property
    def keeps_ranks(self) -> bool:
        """Tell whether the ranks of the config that waits would take the same memory as the current ones."""
        return self._wanted.boot.ranks_fingerprint == self.current.boot.ranks_fingerprint

    def pass_lessons_on(self) -> None:
        """Let the config that waits start with the current one's precautions, if it has the same ranks."""
        if self.keeps_ranks:
            lessons = self._parts.lessons
            lessons.keep(
                self._wanted.boot.memory_fingerprint, lessons.precautions(self.current.boot.memory_fingerprint)
            )

    def change_live(self, setup: Setup) -> None:
        self._use(setup)
        if (site := self._parts.board.snapshot.site) and not setup.identity.replica:
            scheme = "https" if setup.gateway_files.has_tls else "http"
            self._parts.board.post(site=replace(site, endpoint=f"{scheme}://{site.endpoint.partition('://')[2]}"))
        self.confirm()

    def try_out(self, setup: Setup, lifted_pins: Collection[str] = ()) -> "Future[None]":
        """Put a config on trial. The answer comes once it serves, or once the last one does again with those pins."""
        outcome: Future[None] = Future()
        self._lifted_pins = lifted_pins
        self._wanted = setup
        self._cause = ""
        self._outcome = outcome
        self._parts.commands.change.set()
        return outcome

    def switch(self) -> None:
        self._parts.commands.change.clear()
        self.pass_lessons_on()
        self._pins_before = self._parts.pins.values
        self._parts.pins.revert(self._lifted_pins, {})
        self._use(self._wanted)

    def revert(self, cause: str) -> None:
        self._cause = cause
        self._parts.pins.revert(self._lifted_pins, self._pins_before)
        self._use(self._good)

    def confirm(self) -> None:
        """Take note that the current config has booted."""
        if self._good is not self.current:
            self._good = self.current
            self.current.keep()
            self._handover.settings = self.current.launch
            self._handover.save(even_if_unchanged=True)

    def note_serving(self) -> None:
        if self._cause:
            self._end("the new config did not boot, and the last one serves again")
        elif self._outcome and self._good is self._wanted:
            outcome = self._outcome
            self._outcome = None
            outcome.set_result(None)

    def note_trouble(self, gist: str) -> None:
        if self._cause:
            self._end(f"the new config did not boot. The last one is tried until it does ({gist})")

    def note_stop(self) -> None:
        self._end("the deployment has stopped")

    def _end(self, summary: str) -> None:
        outcome = self._outcome
        cause = self._cause
        self._cause = ""
        self._outcome = None
        if outcome is not None:
            outcome.set_exception(TidegateError(f"{summary}. The cause:\n{cause}" if cause else summary))

    def _use(self, setup: Setup) -> None:
        self.current = setup
        self._parts.tuning.settings = setup.tuning
        self._parts.board.post(identity=setup.identity)
