"""An adapter for `tidegate.adapters.keeping.index`, which damages a cache in a GPU's memory too.

A file `damage` in FAULT_FOLDER says "cache" or "side". The rank zeroes the blocks of that pool that it has published
since the last such order, leaves their rows, and deletes the file. It logs each pool's layout, and each reading.
"""

import collections
import os
import sys
import threading
import time
from pathlib import Path

ORDER = Path(os.environ["FAULT_FOLDER"], "damage")
indexes, published = [], collections.defaultdict(list)


def log(*words):
    print("kept_damage:", *words, file=sys.stderr, flush=True)


def damage(index):
    import torch

    backing = index._backing
    torch.cuda.synchronize()  # unlike the driver's own call, it gives this thread a context
    blocks = torch.cat([blocks.cpu() for blocks in published[index]]).unique().to(index._rows.device)
    for rows in backing.block_rows:
        rows.index_fill_(0, blocks, 0)
    torch.cuda.synchronize()
    log("zeroed", len(blocks), "blocks")
    published.clear()


def obey():
    import torch

    while True:
        time.sleep(0.1)
        if ORDER.exists() and (pool := ORDER.read_text()):
            with torch.inference_mode():
                damage(indexes[["cache", "side"].index(pool)])
            ORDER.unlink()


def install(module):
    init, publish, read = module.Index.__init__, module.Index.publish, module.Index.read
    watcher = threading.Thread(target=obey, daemon=True)

    def noted_init(self, backing, entry_words):
        sizes = collections.Counter(size for _, segments in backing.tensors for _, size in segments)
        log("a pool of at most", backing.most_blocks, "blocks has segments of these sizes:", dict(sizes))
        init(self, backing, entry_words)
        indexes.append(self)

    def noted_publish(self, blocks, *args, **kwargs):
        if published[self] and watcher.ident is None:  # a standby publishes only its warm-up, and must not obey
            watcher.start()
        published[self].append(blocks)
        publish(self, blocks, *args, **kwargs)

    def noted_read(self):
        started, listing = time.monotonic(), read(self)
        log(len(listing.blocks), "blocks hold,", len(listing.changed), "do not, in", time.monotonic() - started, "s")
        return listing

    module.Index.__init__, module.Index.publish, module.Index.read = noted_init, noted_publish, noted_read
