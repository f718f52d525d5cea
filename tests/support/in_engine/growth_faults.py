"""An adapter for either engine. The rank whose process id is in FAULT_FOLDER/starved cannot grow its cache."""

import os
from pathlib import Path

from tidegate.adapters.resizing.backing import Backing

STARVED = Path(os.environ["FAULT_FOLDER"], "starved")


def install(module):
    keep = Backing.keep

    def faulty_keep(self, spans):
        before_bytes = self.size_bytes
        keep(self, spans)
        if self.size_bytes > before_bytes and STARVED.exists() and STARVED.read_text() == str(os.getpid()):
            raise MemoryError("no pages today")

    Backing.keep = faulty_keep
