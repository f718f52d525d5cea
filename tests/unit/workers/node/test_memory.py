"""A node's memory."""

import os

import pytest

from tests.support.samples import GIB
from tidegate.workers.node import memory


def test_a_launch_waits_while_memory_is_still_coming_back():
    readings = iter([GIB, 9 * GIB, 60 * GIB, 60 * GIB, 0])
    memory.await_memory(readings.__next__, lambda seconds: None)
    assert list(readings) == [0]


@pytest.mark.parametrize(
    ("env", "percent"),
    [
        ({}, 95),
        ({"RAY_memory_usage_threshold": "0.99"}, 99),
        ({"RAY_min_memory_free_bytes": "2"}, 98),
        ({"RAY_memory_monitor_refresh_ms": "0"}, None),
    ],
)
def test_the_monitors_settings_are_read(env, percent, monkeypatch):
    monkeypatch.setattr(os, "environ", env)
    assert memory.ray_kills_at_bytes(100) == percent
