import asyncio
from types import SimpleNamespace

from tidegate.adapters.sglang import knob_route
from tidegate.adapters.sglang.steps import KNOBS_KEY


def test_sglangs_server_passes_on_no_knobs_of_a_client():
    async def send(manager, obj):
        return [True]

    def taken(settings):
        return asyncio.run(knob_route._send_state(send, None, SimpleNamespace(server_args=settings)))

    assert (taken({"pp_max_micro_batch_size": 1}), taken({KNOBS_KEY + "{}": 0})) == ([True], [False])
