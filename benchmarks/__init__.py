"""Measurements on real hardware. Run each as `tests/isolated python -m benchmarks.NAME`."""
