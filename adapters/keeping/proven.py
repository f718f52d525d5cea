"""The traits of a launch with which a kept or restored prefix has given the logprobs of an ordinary hit.

The kept cache and the disk are made for any cache whose hits read only its blocks. But a wrong block is a wrong answer,
so a launch with a trait that is not here starts cold. `tests/gpu` lifts that, and logs the traits that it has tried.
"""

from collections.abc import Iterable

ON_DISK = {
    # vLLM
    "the cache of a FullAttentionManager",
    "the cache of a SlidingWindowManager",
    "the cache of a MambaManager",
    "speculation by draft_model",
    # SGLang
    "a MHATokenToKVPool",
    "a SWAKVPool",
}
KEPT = {
    *ON_DISK,
    # vLLM
    "latent attention (MLA)",
    "speculation by mtp",
}


def problem(traits: Iterable[str], on_disk: bool) -> str:
    """Return a phrase that follows the name of the disk or of the kept cache, or nothing."""
    unproven = next((trait for trait in traits if trait not in (ON_DISK if on_disk else KEPT)), "")
    return unproven and f"has not been shown to give the right answers with {unproven}"
