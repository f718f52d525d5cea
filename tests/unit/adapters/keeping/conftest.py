import tempfile

import pytest

from tidegate.adapters.protocol.holding import Shelf
from tidegate.workers.agent.holder import Holder


@pytest.fixture
def holder():
    holder = Holder()
    yield holder
    holder.stop_listening()
    holder.clear()


@pytest.fixture
def launch(holder):
    """Return a function that begins a launch, and gives its shelf."""

    def begin():
        holder.listen(path := tempfile.mktemp(dir=folder))
        return Shelf(path, "shelf")

    with tempfile.TemporaryDirectory() as folder:
        yield begin
