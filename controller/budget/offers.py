"""The one profile of all ranks. They run the same steps, so the highest figure of any stands for all."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from tidegate.adapters.domain.steps import Measurement, Probed
from tidegate.adapters.memory.profile import Profile, highest
from tidegate.adapters.protocol.messages import Offer


def worst_of(logs: Iterable[Sequence[Measurement]]) -> tuple[Measurement, ...]:
    """Merge the ranks' measurements of the same steps, in the order in which they ran."""
    return tuple(
        Measurement(
            steps[0].shape,
            max(step.live_bytes for step in steps),
            max(step.reserved_bytes for step in steps),
            max(step.seconds for step in steps),
            max(step.error for step in steps),
        )
        for steps in zip(*logs, strict=True)
    )


def probed_by_all(offers: Mapping[int, Offer]) -> Probed | None:
    """Return None without a probe."""
    results = [offer.probed for offer in offers.values() if offer.probed]
    if not results:
        return None
    if all(probed is results[0] for probed in results):
        return results[0]
    return dataclasses.replace(
        results[0],
        measured=worst_of(probed.measured for probed in results),
        served=highest(*(probed.served for probed in results)),
        backend_bytes=max(probed.backend_bytes for probed in results),
    )


def profile_of(offers: Mapping[int, Offer]) -> Profile | None:
    probed = probed_by_all(offers)
    return Profile(probed, max(offer.kv.page_tokens for offer in offers.values())) if probed else None


def with_probed(offers: Mapping[int, Offer], probed: Probed | None) -> dict[int, Offer]:
    return {rank: dataclasses.replace(offer, probed=probed) for rank, offer in offers.items()}
