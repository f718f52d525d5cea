"""The classes that vLLM loads by name, in its scheduler's process and in every rank."""

import dataclasses
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.base import OffloadingSpec

from tidegate.adapters.disk.orders import Outcome
from tidegate.adapters.vllm.disk import layout
from tidegate.adapters.vllm.disk.manager import Manager
from tidegate.adapters.vllm.disk.worker import Worker


class DiskSpec(OffloadingSpec):  # type: ignore[misc]
    def get_manager(self) -> Manager:
        return Manager(self.config)

    def get_worker(self, kv_caches: Any) -> Worker:
        return Worker(self.config, kv_caches)


@dataclasses.dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """vLLM's own report of finished jobs, with the outcome on each rank."""

    jobs: Any
    outcomes: list[Outcome]

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.jobs.aggregate(other.jobs), self.outcomes + other.outcomes)


class DiskConnector(OffloadingConnector):  # type: ignore[misc]
    """Not every build lets a backend fail a job, so failures travel beside vLLM's own reports."""

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """The kernels keep the layout that they have without a connector. Any has whole blocks to copy."""

    # In the scheduler's process.

    @property
    def manager(self) -> Manager:
        manager: Manager = self.connector_scheduler.manager
        return manager

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        """A request sits one step out after a preemption. vLLM 0.32 fails on a step that has both that and its load,
        as the step after a remedy for NaN may."""
        self.manager.begin_prefill(request)
        if request.num_preemptions > getattr(request, "tidegate_preemptions_seen", 0):
            request.tidegate_preemptions_seen = request.num_preemptions
            return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata = super().build_connector_meta(scheduler_output)
        metadata.tidegate_orders = self.manager.take_orders()
        return metadata

    def update_connector_output(self, connector_output: Any) -> None:
        if (report := connector_output.kv_connector_worker_meta) is not None:
            self.manager.record(report.outcomes)
            connector_output = dataclasses.replace(connector_output, kv_connector_worker_meta=report.jobs)
        super().update_connector_output(connector_output)

    def reset_cache(self) -> bool:
        """vLLM's own reset would forget the jobs in flight. Here they end as usual, and are not published."""
        self.manager.flush()
        return True

    # In a rank.

    @property
    def worker(self) -> Worker:
        worker: Worker = self.connector_worker.worker
        return worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """A cache that can be resized has views of more blocks than an extensible one tells its connector."""
        config = self.connector_worker.kv_cache_config
        blocks = layout.blocks_in_views(config, kv_caches)
        self.connector_worker.kv_cache_config = dataclasses.replace(config, num_blocks=blocks)
        super().register_kv_caches(kv_caches)
        self.worker.start(kv_caches)

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        """This comes first in every step, so room is made before the step's stores are written."""
        if orders := getattr(kv_connector_metadata, "tidegate_orders", None):
            self.worker.transfers.obey(orders)
        super().handle_preemptions(kv_connector_metadata)

    def let_go_of_stores(self) -> None:
        """Also cover those that vLLM holds back until the next step."""
        super().handle_preemptions(OffloadingConnectorMetadata(load_jobs={}, store_jobs={}))
        self.worker.transfers.let_go_of_stores()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        results.failed_recving |= self.worker.take_failed_requests()
        return results

    def build_connector_worker_meta(self) -> Report | None:
        jobs = super().build_connector_worker_meta()
        return None if jobs is None else Report(jobs, self.worker.take_outcomes())
