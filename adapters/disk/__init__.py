"""Prefixes on disk: each rank's files and transfers, and the scheduler's index of what all ranks have."""
