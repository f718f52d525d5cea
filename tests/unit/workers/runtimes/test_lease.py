"""A hold lasts only while a controller wants it."""

import dataclasses
import time

from tests.support.samples import KNOBS
from tests.support.serve import eventually
from tidegate.workers.runtimes.lease import HoldLease


def test_a_hold_ends_by_itself_unless_the_controller_renews_or_replaces_it():
    delivered, held = [], dataclasses.replace(KNOBS, hold=True)
    replaced, forgotten = (HoldLease(delivered.append, lease_s=0.2) for _ in range(2))
    replaced.note(dataclasses.replace(held, version=10))
    replaced.note(dataclasses.replace(KNOBS, version=12))
    forgotten.note(held)
    assert eventually(lambda: delivered) == [dataclasses.replace(KNOBS, version=KNOBS.version + 1)]


def test_the_lease_starts_only_once_the_hold_has_got_past_a_long_step():
    delivered = []
    lease = HoldLease(delivered.append, lease_s=0.05)
    with lease.delivering(dataclasses.replace(KNOBS, hold=True)):
        time.sleep(0.2)
        assert delivered == []
    assert not eventually(lambda: delivered)[0].hold
