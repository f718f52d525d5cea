"""Say what a boot has taken over of the last generation's KV cache. Pure."""

from collections.abc import Sequence

from tidegate.adapters.protocol.keeping import KeptState


def describe(states: Sequence[KeptState]) -> str:
    """`states` has each rank's."""
    adoptions = [state.adoption for state in states if state.adoption]
    reasons = (*(adoption.why_cold for adoption in adoptions), *(state.why_not for state in states))
    if reason := next(filter(None, reasons), ""):
        return f"the KV cache starts empty: {reason}"
    adoption = adoptions[0]
    message = f"the KV cache has kept {adoption.tokens:,} tokens of prefixes"
    if adoption.changed_blocks:
        message += f"; blocks left out since they no longer match their checksums: {adoption.changed_blocks:,}"
    return message
