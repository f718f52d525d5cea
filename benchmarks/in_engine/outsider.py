"""Another process on the GPU. It answers each line with the bytes that it has got for it.

`leave N` holds all of the card but N bytes. `take N` gives up what it last took, and takes up to N at 1 GiB a second.
"""

import sys
import time

import torch

PIECE_BYTES = 64 << 20
BYTES_PER_S = 1 << 30

held: dict[str, list[torch.Tensor]] = {}
for verb, number in map(str.split, sys.stdin):
    pieces = held[verb] = []
    torch.cuda.empty_cache()
    if verb == "leave":
        pieces.append(torch.empty(max(0, torch.cuda.mem_get_info()[0] - int(number)), dtype=torch.uint8, device="cuda"))
    started = time.monotonic()
    for done_bytes in range(0, int(number) if verb == "take" else 0, PIECE_BYTES):
        time.sleep(max(0, started + done_bytes / BYTES_PER_S - time.monotonic()))
        try:
            pieces.append(torch.empty(min(PIECE_BYTES, int(number) - done_bytes), dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            break
    print(sum(piece.nbytes for piece in pieces), flush=True)
