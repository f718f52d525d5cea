"""Runs the gateway of the checkout on its path until its input ends, and prints where it listens and forwards to."""

import json
import sys

from tests.support.faulty_engine import Rig

with Rig() as rig:
    engine, rig.engine = rig.boot(), None
    engine.kill()  # the mock engine takes its port
    print(json.dumps({"pid": rig.view().pid, "port": rig.listen.port, "engine_port": engine.address.port}), flush=True)
    sys.stdin.read()
