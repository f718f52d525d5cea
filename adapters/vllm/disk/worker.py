"""A rank's backend: it turns the connector's jobs into transfers."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult, get_offload_group_idx

from tidegate.adapters.disk import block_file
from tidegate.adapters.disk.copier import Copier
from tidegate.adapters.disk.folder import Folder
from tidegate.adapters.disk.orders import Listing, Outcome
from tidegate.adapters.disk.transfers import Run, Transfers
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.vllm.disk import layout
from tidegate.adapters.vllm.disk.manager import TicketSpec


class _Job(NamedTuple):
    job_id: int
    loading_request: str | None
    size_bytes: int
    started_at: float


class Worker(OffloadingWorker):  # type: ignore[misc]
    transfers: Transfers

    def __init__(self, offloading_config: Any, canonical: Any) -> None:
        self._config = offloading_config
        self._canonical = canonical
        self._file_bytes: dict[int, int] = {}  # by vLLM's number of the group
        self._jobs: dict[int, _Job] = {}  # by the ticket's number
        self._outcomes: list[Outcome] = []
        self._failed_requests: set[str] = set()

    def start(self, views: Mapping[str, Any]) -> None:
        settings = Settings.from_env().disk
        assert settings is not None
        copier = Copier(layout.groups_of(self._config, self._canonical, views))
        for group, block_bytes in zip(self._config.groups, copier.block_bytes, strict=True):
            self._file_bytes[group.group_id] = block_file.size_bytes(block_bytes)
        folder = Folder(settings, self._config.parallel.rank, layout.digest(self._config, views))
        self.transfers = Transfers(folder, copier)

    def open(self) -> tuple[Listing, dict[int, int]]:
        """Return what the folder has, and the size of a file for each group."""
        return self.transfers.open(), self._file_bytes

    def submit_store(self, job_id: int, in_cache: Any, spec: TicketSpec) -> bool:
        self._note(job_id, spec, loading_request=None)
        self.transfers.store(spec.ticket.number, self._runs(spec, in_cache))
        return True

    def submit_load(self, job_id: int, spec: TicketSpec, in_cache: Any) -> bool:
        self._note(job_id, spec, loading_request=spec.request_id)
        self.transfers.load(spec.ticket.number, self._runs(spec, in_cache))
        return True

    def wait(self, job_ids: set[int]) -> None:
        """vLLM is about to reuse those jobs' blocks. It needs them to be left alone, not to be on the disk."""
        self.transfers.let_go([number for number, job in self._jobs.items() if job.job_id in job_ids])

    def get_finished(self) -> list[Any]:
        results = []
        for outcome in self.transfers.take_outcomes():
            job = self._jobs.pop(outcome.number)
            self._outcomes.append(outcome)
            if outcome.fault is None:
                results.append(TransferResult(job.job_id, True, job.size_bytes, time.monotonic() - job.started_at))
                continue
            results.append(TransferResult(job.job_id, True))
            if job.loading_request is not None:
                self._failed_requests.add(job.loading_request)
        return results

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def take_failed_requests(self) -> set[str]:
        failed_requests, self._failed_requests = self._failed_requests, set()
        return failed_requests

    def _note(self, job_id: int, spec: TicketSpec, loading_request: str | None) -> None:
        size_bytes = sum(self._file_bytes[get_offload_group_idx(key)] for key in spec.ticket.keys)
        self._jobs[spec.ticket.number] = _Job(job_id, loading_request, size_bytes, time.monotonic())

    def _runs(self, spec: TicketSpec, in_cache: Any) -> list[Run]:
        """Within a group, vLLM gives the keys and the blocks in the same order."""
        runs = []
        for index, (group, blocks) in enumerate(zip(self._config.groups, self._blocks_by_group(in_cache), strict=True)):
            keys = [key for key in spec.ticket.keys if get_offload_group_idx(key) == group.group_id]
            if len(keys) != len(blocks):
                raise ValueError(f"prefix_cache.disk: vLLM has given {len(keys)} keys for {len(blocks)} blocks")
            runs.append(Run(index, keys, blocks))
        return runs

    def _blocks_by_group(self, in_cache: Any) -> list[list[int]]:
        """Older builds give the blocks' numbers. Newer ones give the address of each block in each of its tensors."""
        by_group = []
        start = 0
        if hasattr(in_cache, "block_ids"):
            for count in in_cache.group_sizes:
                by_group.append(in_cache.block_ids[start : start + count].tolist())
                start += count
            return by_group
        for count, references in zip(in_cache.group_block_counts, self._canonical.group_data_refs, strict=True):
            rows = self._canonical.tensors[references[0].tensor_idx].tensor
            addresses = in_cache.ptrs[start : start + count].tolist()
            by_group.append([(address - rows.data_ptr()) // rows.stride(0) for address in addresses])
            start += count * len(references)
        return by_group
