"""Lists and shrinks a folder on all ranks, and saves each share. Usage: shrinking.py FOLDER"""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import tfpipe
from tests.images.common import SIZED
from tests.support import column
from tfpipe.images import shrinking

folder = Path(sys.argv[1])
world = tfpipe.init("horovod")
shrinking._SHARD_IMAGES = 2
with mock.patch.object(os, "scandir", wraps=os.scandir) as scandir:
    options = {"global_batch_size": 4, "shrink": 30, "cache_dir": folder / "cache"}
    data = tfpipe.from_images(folder / "photos", **options)
listed = [str(call.args[0]) for call in scandir.call_args_list if "photos" in str(call.args[0])]
steps = list(data.transform(*SIZED).batches())
fields = {name: column(steps, name) for name in ("index", "image")}
np.savez(folder / str(world.rank), listed=np.array(listed, str), **fields)
