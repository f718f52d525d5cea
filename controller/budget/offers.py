"""What is read from all ranks' offers at once, or changed in all of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tidegate.adapters.cost.model import Costs
from tidegate.adapters.protocol.messages import Offer


def cost_models(offers: Mapping[int, Offer]) -> dict[int, Costs]:
    """By rank. Empty without a probe."""
    return {rank: Costs(offer.probed, offer.kv.page_tokens) for rank, offer in offers.items() if offer.probed}


def with_probe(offers: Mapping[int, Offer], **changes: Any) -> dict[int, Offer]:
    """With those fields of `Probed` replaced."""
    return {
        rank: dataclasses.replace(offer, probed=offer.probed and dataclasses.replace(offer.probed, **changes))
        for rank, offer in offers.items()
    }
