"""Files in folders and buckets, byte ranges of them, atomic writes and the cache."""

import os

PathLike = str | os.PathLike[str]
