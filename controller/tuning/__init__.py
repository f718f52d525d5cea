"""Knobs, pins, readings, the tuner's policy and loop, and the chunk schedule."""
