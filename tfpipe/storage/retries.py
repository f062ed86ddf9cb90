"""The one policy for faults that come and go, as they do while a file server fails over."""

import errno
import os
import re
import time
from collections.abc import Callable
from typing import TypeVar

from tfpipe.errors import StorageError, seconds_from
from tfpipe.storage.stalls import Watched

T = TypeVar("T")

_PASSING = {
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ESHUTDOWN,  # a Lustre client that was evicted
    errno.EHOSTDOWN,
    errno.EREMOTEIO,
}
_IN_TENSORSTORE = re.compile(r"\[os_error_code='(\d+)'\]")  # it raises ValueError for every fault
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 10.0  # seconds


def passing_fault(error: BaseException | None) -> int | None:
    """The number of the passing fault behind `error`, which a library may have wrapped."""
    while error is not None and not isinstance(error, StorageError):
        if isinstance(error, OSError) and error.errno in _PASSING:
            return error.errno
        stated = isinstance(error, ValueError) and _IN_TENSORSTORE.search(str(error))
        if stated and int(stated[1]) in _PASSING:
            return int(stated[1])
        error = error.__cause__ or error.__context__
    return None


class Patience:
    """The time that is left to wait for one fault to pass. It counts from the first failure."""

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    def wait(self, name: object, error: Exception) -> bool:
        """Pauses before another try. Returns False at once if `error` is no passing fault.

        It raises `StorageError` once the time is up.
        """
        fault = passing_fault(error)
        if fault is None:
            return False
        seconds = seconds_from("TFPIPE_RETRY_SECONDS", 300)
        self._deadline = self._deadline or time.monotonic() + seconds
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise StorageError(
                f"The storage kept failing for {seconds:g} s, at {name}: {os.strerror(fault)}. "
                "Start again once it works, or raise TFPIPE_RETRY_SECONDS."
            ) from error
        time.sleep(min(self._pause, left))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return True


def retrying(name: object, work: Callable[[], T]) -> T:
    """Does `work`, which opens its files itself, again after each passing fault."""
    patience = Patience()
    while True:
        try:
            return work()
        except Exception as error:
            if not patience.wait(name, error):
                raise


def patiently(name: object, call: Callable[[], T]) -> T:
    """`retrying`, for a call that is short unless the storage hangs. A stall is noticed."""
    with Watched(name):
        return retrying(name, call)
