"""Say what a boot has taken over of the last generation's KV cache and weights. Pure."""

from collections.abc import Sequence

from tidegate.adapters.protocol.keeping import KeptState
from tidegate.adapters.protocol.weights import WeightsState
from tidegate.controller.config.units import show_bytes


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


def describe_weights(states: Sequence[WeightsState]) -> str:
    if why_not := next((state.why_not for state in states if state.why_not), ""):
        return f"a restart will load the weights again: {why_not}"
    size, seconds = show_bytes(sum(state.size_bytes for state in states)), max(state.seconds for state in states)
    if states[0].is_adopted:
        message = f"the ranks have mapped and checked {size} of kept weights, in {seconds:.2f} s"
        if duplicated_bytes := sum(state.duplicated_bytes for state in states):
            message += f"; the engine's loader has made {show_bytes(duplicated_bytes)} of them again"
        return message
    return f"the agents hold {size} of weights for a restart, which has added {seconds:.2f} s to this boot"
