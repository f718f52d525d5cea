"""Hooks on the places where PyTorch waits for another process: for too short a time, or for ever."""
