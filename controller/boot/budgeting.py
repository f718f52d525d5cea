"""The phases of a boot that has a budget, from the loaded weights to the end of warm-up."""

import dataclasses
from collections.abc import Mapping

from tidegate.adapters.memory.exhaustion import denied_bytes
from tidegate.adapters.memory.profile import highest
from tidegate.adapters.memory.table import is_clearly_more
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Allowance, Capabilities, Confirmation, Loaded, Offer
from tidegate.controller.boot import adapter_check, granting
from tidegate.controller.boot.barrier import BootBarrier
from tidegate.controller.boot.fingerprint import fingerprint
from tidegate.controller.boot.probing import Prober
from tidegate.controller.boot.profiling import Profiling
from tidegate.controller.boot.settings import BootSettings, Carryover
from tidegate.controller.boot.sizing import Sizing
from tidegate.controller.budget import logits, reports
from tidegate.controller.budget.agreement import state_blocks
from tidegate.controller.budget.held import as_if_cold
from tidegate.controller.budget.ledger import usual_margin_bytes
from tidegate.controller.budget.offers import probed_by_all, with_probed
from tidegate.controller.budget.precautions import (
    Precautions,
    Progress,
    Relaunch,
    after_running_out,
    require_state_blocks,
)
from tidegate.controller.budget.probe_plan import GPU_PROBE_S, PROBE_S, Bounds, was_tight
from tidegate.controller.budget.shares import shares
from tidegate.controller.budget.warm_up import WarmUpTookMore
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import EngineFailure, Refusal, TidegateError
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.profiles import KeptProfile


class Budgeting:
    """Takes one boot through these phases. Make it once the ranks have said that their weights are in."""

    def __init__(
        self,
        settings: BootSettings,
        carryover: Carryover,
        board: Board,
        barrier: BootBarrier,
        agreed: Capabilities,
        loaded: Mapping[int, Loaded],
    ) -> None:
        self._settings, self._carryover, self._capabilities = settings, carryover, agreed
        self._board, self._barrier = board, barrier
        self._hello = board.snapshot.engine.hellos[0]
        self._prober = Prober(barrier, board.events, settings.request.floor_bytes)
        self._sizing: Sizing | None = None
        self._to_store: KeptProfile | None = None
        self._launched = self._progress(loaded)
        # An engine may raise its chunk for an image. Other steps keep to the stated one.
        stated_tokens = carryover.precautions.max_chunk_tokens or settings.chunk_tokens or self._launched.chunk_tokens
        chunk_tokens = min(self._launched.chunk_tokens, stated_tokens)
        self._request = dataclasses.replace(settings.request, max_chunk_tokens=chunk_tokens)
        probes = Lever.PROBE in agreed.levers
        self._fingerprint = fingerprint(settings, carryover.specs, self._hello, loaded) if probes else ""
        self._stored = self._stored_profile()
        self._logits_bytes = self._stored.logits_bytes if self._stored else self._logits_budget()

    def run(self, caps: tuple[int | None, ...]) -> Booted:
        """Return once the ranks have asked for their `Go`, which is for the caller to send."""
        settings, precautions = self._settings, self._carryover.precautions
        self._note_precautions(precautions)
        stored = self._stored.probed if self._stored else None
        self._barrier.answer(Allowance(self._launched.free_bytes, self._logits_bytes, caps, stored))
        on_gpu = settings.device == "cuda"
        bounds = Bounds(
            self._request.max_chunk_tokens,
            GPU_PROBE_S if on_gpu else PROBE_S,
            tuple(step.shape for step in precautions.too_large),
            on_gpu,
            is_tight=settings.request.kv is not None and settings.limited,
        )
        profiling = Profiling(self._prober, self._board.events, bounds, stored)
        if Lever.PROBE in self._capabilities.levers:
            self._barrier.enter("profile", "checking the stored profile" if stored else "probing what a prefill costs")
            profiling.probe()
            if self._stored and profiling.stored is None:
                self._forget_stored_profile()
                if self._carryover.adopts_cache:
                    raise EngineFailure(
                        "the stored profile no longer holds, and a new one needs the kept cache's memory"
                    )
        sizing = self._agree(profiling)
        self._barrier.enter("warm_up", "allocating the KV cache and warming up")
        if sizing.offers[0].engine.rehearses and (probed := probed_by_all(sizing.offers)):
            sizing.rehearsed(profiling.rehearse(probed, sizing.agreed, sizing.capture_tokens))
        confirmations = as_if_cold(self._barrier.gather(Confirmation))
        try:
            budget, context_tokens = sizing.settle(confirmations)
        finally:  # a boot that fails here has measured what the next one must allow for
            self._after_warm_up(sizing, profiling)
        settled = granting.for_cache(self._capabilities, confirmations)
        if settled != self._capabilities:
            self._board.events.add("mode", f"the KV cache keeps its size: {settled.off[-1].reason}")
        return Booted(
            self._board.snapshot.engine.hellos,
            sizing.offers,
            confirmations,
            budget,
            self._logits_bytes,
            context_tokens,
            sizing.report,
            sizing.report_path,
            self._fingerprint,
            settled,
        )

    def store_profile(self) -> None:
        """Call this once the engine serves."""
        if self._to_store:
            self._carryover.profiles.keep(self._fingerprint, self._to_store)
            self._to_store = None

    def after_running_out(self, error: TidegateError) -> TidegateError:
        """Return a `Relaunch` if the next launch can give up something, or else the error."""
        if self._stored and self._prober.running:  # it said that the step would fit, and would say so again
            self._forget_stored_profile()
        sizing = self._sizing
        requests = sizing.offers[0].engine.max_requests if sizing else self._prober.requests
        progress = dataclasses.replace(
            self._launched,
            requests=None if self._settings.stated_requests else requests,
            step=self._prober.running,
            spare_kv_bytes=sizing.spare_kv_bytes if sizing else None,
            denied_bytes=error.short_bytes if isinstance(error, WarmUpTookMore) else denied_bytes(str(error)),
        )
        precautions = after_running_out(self._carryover.precautions, progress)
        return Relaunch(error, precautions) if precautions else error

    def _progress(self, loaded: Mapping[int, Loaded]) -> Progress:
        readings = {rank: asked.reading for rank, asked in loaded.items()}
        split = shares(readings, self._settings.request.floor_bytes)
        rank, share = min(split.items(), key=lambda item: item[1].free_bytes)
        if share.free_bytes <= 0 and Lever.CAP in self._capabilities.levers:
            raise Refusal(
                f"with the weights loaded, rank {rank} is {show_bytes(-share.free_bytes)} past its floor: of "
                f"{show_bytes(share.total_bytes)}, it holds {show_bytes(readings[rank].reserved_bytes)}, others hold "
                f"{show_bytes(share.non_torch_bytes)}, and memory.floor keeps {show_bytes(share.floor_bytes)} free"
            )
        return Progress(
            share.free_bytes if share.free_bytes > 0 else readings[rank].available_bytes,
            loaded[0].chunk_tokens,
            usual_margin_bytes(share.total_bytes),
            stated_requests=self._settings.stated_requests,
        )

    def _note_precautions(self, precautions: Precautions) -> None:
        if not str(precautions):
            return
        message = f"an earlier launch ran out of memory, so this one has {precautions}"
        if precautions.free_then_bytes and is_clearly_more(self._launched.free_bytes, precautions.free_then_bytes):
            self._carryover.lessons.keep(self._settings.memory_fingerprint, precautions.margin_only())
            message += "; there is more memory now, so the next boot goes without"
        self._board.events.add("budget", message)

    def _stored_profile(self) -> KeptProfile | None:
        """Return the stored profile, unless its probe was short of memory or had a logits budget that does not suit."""
        stored = None if self._carryover.is_cold else self._carryover.profiles.get(self._fingerprint)
        if stored is None:
            return None
        has_more_memory = is_clearly_more(self._launched.free_bytes, stored.free_bytes)
        is_outgrown = has_more_memory and was_tight(stored.probed, stored.free_bytes)
        budget_bytes, probed_bytes = self._logits_budget() or 0, stored.logits_bytes or 0
        has_other_logits = probed_bytes < budget_bytes / 2 or is_clearly_more(probed_bytes, budget_bytes)
        return None if is_outgrown or has_other_logits else stored

    def _logits_budget(self) -> int | None:
        engine, model, adapters = self._settings.engine, self._settings.model, adapter_check.adapter_names(self._hello)
        if "logits" not in adapters or Lever.LOGITS not in self._capabilities.levers:
            return None
        if stated := self._settings.stated_logits:
            return stated.size_bytes
        context_tokens = self._request.context_tokens or model.context_tokens
        if not (model.has_indexer and context_tokens):
            return engine.logits_bytes
        streams = "indexer" in adapters and model.family.startswith(engine.streamed_families)
        free_bytes = self._launched.free_bytes
        return logits.logits_budget(engine.logits_bytes, self._request, context_tokens, free_bytes, streams)

    def _agree(self, profiling: Profiling) -> Sizing:
        self._barrier.enter("agreement", "agreeing on the KV cache")
        settings, precautions = self._settings, self._carryover.precautions
        sizing = Sizing(settings, self._carryover, self._board, self._request, self._new_report())
        late_bytes = self._stored.late_bytes if self._stored else None
        while True:
            offers = as_if_cold(self._barrier.gather(Offer))
            probed = profiling.result(probed_by_all(offers))
            if probed and self._stored and offers[0].engine.rehearses:  # it runs more requests in more memory
                probed = dataclasses.replace(probed, max_requests=offers[0].engine.max_requests or probed.max_requests)
            offers = with_probed(offers, probed and dataclasses.replace(probed, too_large=precautions.too_large))
            try:
                agreement, self._sizing = sizing.agree(offers, late_bytes), sizing
            except Refusal as refusal:
                raise self._with_way_out(refusal) from None
            if agreement.kv_tokens and not offers[0].warmed_up:
                blocks, flag = state_blocks(offers, agreement.kv_tokens), settings.engine.requests_flag
                at = dataclasses.replace(self._launched, requests=offers[0].engine.max_requests)
                require_state_blocks(precautions, at, blocks, flag, bool(settings.stated_requests))
            self._barrier.answer(agreement)
            if not offers[0].provisional:
                return sizing
            self._barrier.enter("warm_up", "warming up under a ceiling for the KV cache")

    def _with_way_out(self, refusal: Refusal) -> Refusal:
        logits_bytes = self._logits_bytes or 0
        if not self._settings.model.has_indexer or logits_bytes <= logits.SMALLEST_LOGITS_BYTES:
            return refusal
        note = f"the indexer's logits take up to {show_bytes(logits_bytes)} of the transient"
        return Refusal(*refusal.problems, f"{note}; prefill.max_logits_bytes lowers that")

    def _new_report(self) -> reports.Report:
        identity = self._board.snapshot.identity
        return reports.Report(
            time=reports.now(),  # it names the report, so each save replaces the last
            name=identity.name,
            engine=identity.engine,
            engine_version=self._hello.engine_version,
            model=identity.model,
            model_context_tokens=0,
            fingerprint=self._fingerprint,
            request=self._request,
            offers=(),
            stated_requests=self._settings.stated_requests,
        )

    def _after_warm_up(self, sizing: Sizing, profiling: Profiling) -> None:
        """Store what the next boot must allow for. Until this one serves, it lowers nothing that a rollback needs."""
        if self._stored and profiling.stored is None:  # a rehearsal has too little memory for a whole new one
            self._forget_stored_profile()
            return
        profiles, measured = self._carryover.profiles, self._measured_profile(sizing)
        self._to_store = measured
        if measured and self._stored:
            figures = (figure for figure in (measured.late_bytes, self._stored.late_bytes) if figure is not None)
            profiles.keep(self._fingerprint, dataclasses.replace(measured, late_bytes=max(figures, default=None)))
        elif measured and profiles.get(self._fingerprint) is None:
            profiles.keep(self._fingerprint, measured)

    def _measured_profile(self, sizing: Sizing) -> KeptProfile | None:
        """Return what is to be stored. Real steps stay in it even if this boot could not afford them."""
        if (probed := probed_by_all(sizing.offers)) is None:
            return None
        probed = dataclasses.replace(probed, too_large=())
        late_bytes = max(sizing.late_bytes.values(), default=None)
        if self._stored is None:
            return KeptProfile(probed, self._logits_bytes, self._launched.free_bytes, late_bytes)
        probed = dataclasses.replace(probed, served=highest(self._stored.probed.served, probed.served))
        return dataclasses.replace(self._stored, probed=probed, late_bytes=late_bytes)

    def _forget_stored_profile(self) -> None:
        self._carryover.profiles.forget(self._fingerprint)
        self._stored = None
