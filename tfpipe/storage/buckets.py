"""Objects in S3, Google Cloud Storage and Azure, through obstore, which retries every request."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from tfpipe.errors import DataError, Error, UsageError, import_extra

# Each scheme, and the variables that hold its credentials.
SCHEMES = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
MAX_MOVED_BYTES = 5 * 2**30  # S3 copies no larger object in one request
RETRIES = {"max_retries": 20, "retry_timeout": timedelta(minutes=3)}

Meta = dict[str, Any]  # obstore's `ObjectMeta`


class Changed(Exception):
    """The object is no longer the version that was asked for."""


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


def _store(url: str) -> tuple[Any, str]:
    bucket, key = split(url)
    settings = tuple(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return _client(bucket, settings, os.getpid()), key


_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")


@functools.lru_cache(16)
def _client(bucket: str, *_: object) -> Any:
    """One for each bucket, process and set of variables, so that connections are kept."""
    # Plain HTTP is used only for an endpoint that the user named so. A read of any size may take
    # its time, unless it stalls.
    options = {"allow_http": True, "read_timeout": "30s", "timeout": "1h"}
    stores = import_extra("obstore.store", "buckets")
    return stores.from_url(bucket, client_options=options, retry_config=RETRIES)


@contextmanager
def _request(url: str, verb: str = "read") -> Iterator[None]:
    """A missing object is a `FileNotFoundError`, as a missing file is."""
    try:
        yield
    except (Error, FileNotFoundError):
        raise
    except Exception as error:
        if type(error).__name__ == "PreconditionError":
            raise Changed from error
        reason = " ".join(str(error).partition("\n\nDebug source:")[0].split())
        reason = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", reason)  # a query may hold a token
        raise DataError(
            f"Can't {verb} {url}: {reason[:600].rstrip('.')}. Check the bucket's name, the "
            f"network, and {SCHEMES[url.partition(':')[0]]}."
        ) from None


def head(url: str) -> Meta:
    with _request(url):
        store, key = _store(url)
        return dict(store.head(key))


def listed(folder: str, deep: bool) -> dict[str, Meta]:
    """The objects in `folder`, by URL. obstore asks for one page after another."""
    with _request(folder, "list"):
        store, key = _store(folder)
        found = store.list(key).collect() if deep else store.list_with_delimiter(key)["objects"]
    return {f"{split(folder)[0]}/{meta['path']}": meta for meta in found}


class Reader:
    """Ranges of one version of an object."""

    def __init__(self, url: str, version: str) -> None:
        with _request(url):
            self.url, (self._store, self._key) = url, _store(url)
        self._options = {"if_match": version} if version else {}

    def read(self, start: int, stop: int) -> memoryview:
        with _request(self.url):
            options = {"range": (start, stop), **self._options}
            return memoryview(self._store.get(self._key, options=options).bytes())


def upload(url: str, path: Path) -> None:
    with _request(url, "write"):
        store, key = _store(url)
        store.put(key, path)


def move(source: str, target: str) -> None:
    with _request(target, "write"):
        store, key = _store(source)
        store.rename(key, split(target)[1])


def remove(url: str) -> None:
    with _request(url, "delete"):
        store, key = _store(url)
        store.delete(key)
