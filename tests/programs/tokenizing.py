"""Tokenizes FOLDER/*.txt slowly, notes each text that it did, and checks the result."""

import sys
import time
from pathlib import Path

import tfpipe
from tfpipe.distributed.world import current_world

folder, world = Path(sys.argv[1]), current_world()


def tokenizer(text):
    with open(folder / f"rank-{world.rank}", "a") as file:
        print(text, file=file)
    deadline = time.monotonic() + 60
    while len(list(folder.glob("rank-*"))) < world.size and time.monotonic() < deadline:
        time.sleep(0.01)  # until all ranks are at work, which they never are if they take turns
    return [int(text)]


data = tfpipe.from_text(
    folder / "*.txt", tokenizer, tokenizer_key="v1", cache_dir=folder, global_batch_size=2
)
for batch in data.batches():
    assert batch["token_ids"][:, 0].tolist() == batch["index"].tolist()
