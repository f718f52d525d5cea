"""Immutable snapshots, events, and the checkpoint that a new controller takes over from."""
