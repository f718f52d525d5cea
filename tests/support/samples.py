"""Inputs for the pure decisions."""

from tidegate.adapters.messages import KvCost, Offer, Reading

MIB = 1 << 20
GIB = 1 << 30


def reading(available_gib, reserved_gib=10, pool="gpu:0", total_gib=80, limit_gib=None):
    held = int(reserved_gib * GIB)
    limit = limit_gib and int(limit_gib * GIB)
    return Reading("cuda", pool, int(total_gib * GIB), int(available_gib * GIB), held, held, limit)


def offer(memory, bytes_per_token=64 * 1024, page_tokens=16, context_tokens=1 << 20, margin_fraction=0.0):
    return Offer(memory, 8 * GIB, KvCost(bytes_per_token, 0, page_tokens), margin_fraction, context_tokens)


def own_gpus(*available_gib):
    return {rank: offer(reading(free, pool=f"gpu:{rank}")) for rank, free in enumerate(available_gib)}
