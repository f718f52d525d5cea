"""The phases of a boot, and the barrier between them."""
