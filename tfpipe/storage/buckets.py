"""Objects in S3, Google Cloud Storage and Azure, through obstore, which retries every request."""

import functools
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from tfpipe.errors import Error, StorageError, SystemFault, UsageError, import_extra

# Each scheme, and the variables that hold its credentials.
SCHEMES = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
MAX_MOVED_BYTES = 5 * 2**30  # S3 copies no larger object in one request
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_TRUNCATED_TRIES = 5  # for a response that ends early
_COPY_SECONDS = 3600
RETRIES = {"max_retries": 20, "retry_timeout": timedelta(minutes=3)}

T = TypeVar("T")
Meta = dict[str, Any]  # obstore's `ObjectMeta`


class Changed(Exception):
    """The object is no longer the version that was asked for."""


def variable(*names: str) -> str | None:
    """The value of the first of these variables that is set."""
    return next(filter(None, map(os.environ.get, names)), None)


def is_set(name: str) -> bool:
    """Whether a variable is true, as obstore reads it."""
    return os.environ.get(name, "").lower() in ("1", "true", "on", "yes", "y")


def split(url: str) -> tuple[str, str]:
    """`scheme://bucket`, and the key. Nothing in it is taken as a query or an escape."""
    scheme, _, rest = url.partition("://")
    if scheme not in SCHEMES:
        raise UsageError(
            f"tfpipe reads files, s3://, gs:// and az://, and not {url}. Copy the shards here, or "
            "use interleave_records if TensorFlow reads that scheme."
        )
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


@functools.lru_cache(16)
def _client(bucket: str, *_: object) -> Any:
    """The other arguments are only cache keys: a client is reused, to keep its connections."""
    # Plain HTTP is used only if the user's endpoint starts with http://. A large read may take
    # long, so time out mainly when no data arrives.
    options = {"allow_http": True, "read_timeout": "30s", "timeout": "1h"}
    stores = import_extra("obstore.store", "buckets")
    return stores.from_url(bucket, client_options=options, retry_config=RETRIES)


def _store(url: str) -> Any:
    settings = tuple(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return _client(split(url)[0], settings, os.getpid())


def _request(url: str, verb: str, call: Callable[[Any, str], T], store: Any = None) -> T:
    """`call(store, key)`. A missing object is a `FileNotFoundError`, as a missing file is."""
    for _ in range(_TRUNCATED_TRIES):
        try:
            return call(store or _store(url), split(url)[1])
        except (Error, FileNotFoundError):
            raise
        except Exception as error:
            if type(error).__name__ == "PreconditionError":
                raise Changed from error
            reason = " ".join(str(error).partition("\n\nDebug source:")[0].split())
        # obstore retries a truncated object, but not other truncated responses, such as a listing.
        if "response body" not in reason:
            break
    reason = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", reason)  # a query may hold a token
    raise SystemFault(
        f"Can't {verb} {url}: {reason[:600].rstrip('.')}. Check the bucket's name, the network, "
        f"and {SCHEMES[url.partition(':')[0]]}."
    )


def head(url: str) -> Meta:
    return _request(url, "read", lambda store, key: store.head(key))


def list_objects(folder: str, deep: bool) -> dict[str, Meta]:
    """The objects in `folder`, by URL. With `deep`, also those in its subfolders."""

    def ask(store: Any, key: str) -> list[Meta]:
        if deep:
            return store.list(key).collect()
        return store.list_with_delimiter(key)["objects"]

    return {f"{split(folder)[0]}/{meta['path']}": meta for meta in _request(folder, "list", ask)}


class ObjectReader:
    """Ranges of one version of an object."""

    def __init__(self, url: str, version: str) -> None:
        self.url = url
        self._store = _request(url, "read", lambda store, _: store)
        self._options = {"if_match": version} if version else {}

    def read(self, start: int, stop: int) -> memoryview:
        def get(store: Any, key: str) -> memoryview:
            options = {"range": (start, stop), **self._options}
            return memoryview(store.get(key, options=options).bytes())

        return _request(self.url, "read", get, self._store)


def upload(url: str, path: Path) -> None:
    _request(url, "write", lambda store, key: store.put(key, path))


def move(source: str, target: str) -> None:
    size = None
    if source.startswith("az://"):
        size = head(source)["size"]
    _request(target, "write", lambda store, key: store.copy(split(source)[1], key))
    if size is not None:
        _await_copy(target, size)
    with suppress(FileNotFoundError):
        remove(source)


def _await_copy(url: str, size: int) -> None:
    """Azure may answer while it still copies. Until it is done, the target has no bytes."""
    deadline = time.monotonic() + _COPY_SECONDS
    pause = 0.05
    while head(url)["size"] != size:
        if time.monotonic() > deadline:
            raise StorageError(f"Azure hasn't finished copying to {url}. Start again.")
        pause = min(2 * pause, 5)
        time.sleep(pause)


def remove(url: str) -> None:
    _request(url, "delete", lambda store, key: store.delete(key))
