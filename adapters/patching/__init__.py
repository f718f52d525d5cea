"""Applying hooks to an engine, and checking that they still fit it."""
