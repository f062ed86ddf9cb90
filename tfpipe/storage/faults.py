"""Faults of the storage: those that pass are waited for, and a call that hangs is named.

No thread can be brought back from a call that hangs, and an orderly exit would wait for it. So a
thread of its own watches all calls, and ends the process at once.
"""

import errno
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from tfpipe.arguments import seconds_from_env
from tfpipe.errors import StorageError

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

TICK = 1.0  # seconds
FIRST_WARNING = 60.0
LATER_WARNINGS = 300.0
_GIVEN_UP = 10.0  # seconds after which a call no longer delays SIGTERM or Ctrl-C


def passing_fault(error: BaseException | None) -> int | None:
    """The number of the passing fault behind `error`, which a library may have wrapped."""
    while error is not None and not isinstance(error, StorageError):
        if isinstance(error, OSError) and error.errno in _PASSING:
            return error.errno
        in_message = isinstance(error, ValueError) and _IN_TENSORSTORE.search(str(error))
        if in_message and int(in_message[1]) in _PASSING:
            return int(in_message[1])
        error = error.__cause__ or error.__context__
    return None


class RetryBudget:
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
        seconds = seconds_from_env("TFPIPE_RETRY_SECONDS", 300)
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
    budget = RetryBudget()
    while True:
        try:
            return work()
        except Exception as error:
            if not budget.wait(name, error):
                raise


def storage_call(name: object, call: Callable[[], T]) -> T:
    """`retrying`, for a call that is short unless the storage hangs. A stall is noticed."""
    with StallWatch(name):
        return retrying(name, call)


def stall_timeout() -> float:
    """The seconds after which a stall ends the job."""
    return seconds_from_env("TFPIPE_STALL_TIMEOUT", 1800) or math.inf


class StallWatch:
    """A context for calls to the storage.

    `what` names the file. For a series of calls, it is a function that names the current one,
    or returns no text between two calls.
    """

    __slots__ = ("interrupted", "place", "seconds", "what")

    def __init__(self, what: object | Callable[[], str]) -> None:
        self.what = what
        self.place = ""
        self.seconds = 0.0
        self.interrupted = False

    def __enter__(self) -> None:
        if not _watcher.is_ready:
            _watcher.prepare()
        _watcher.calls.add(self)

    def __exit__(self, *_: object) -> None:
        _watcher.calls.discard(self)

    def tick(self) -> None:
        place = self.what() if callable(self.what) else str(self.what)
        if place and place == self.place:
            self.seconds = self.seconds + TICK
        else:
            self.seconds = 0.0
        self.place = place


class _Watcher:
    def __init__(self) -> None:
        self.calls: set[StallWatch] = set()
        self.is_ready = False
        self.signal_pipe: tuple[int, int] | None = None
        self._thread_started = False
        self._starting = threading.Lock()

    def prepare(self) -> None:
        with self._starting:
            if not self._thread_started:
                stall_timeout()  # raises for a wrong value, on the caller's thread
                threading.Thread(target=self._watch, name="tfpipe-stalls", daemon=True).start()
                self._thread_started = True
        if threading.current_thread() is threading.main_thread():
            self._hear_signals()
            self.is_ready = True

    def _hear_signals(self) -> None:
        """Python's handlers wait for the main thread, which may itself wait inside TensorFlow."""
        reading_end, writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        earlier = signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
        if earlier == -1:
            self.signal_pipe = reading_end, writing_end
        else:  # an event loop needs it
            signal.set_wakeup_fd(earlier)
            os.close(reading_end)
            os.close(writing_end)

    def _new_signals(self) -> bytes:
        with suppress(BlockingIOError):
            if not self.signal_pipe:
                return b""
            return os.read(self.signal_pipe[0], 2**16)
        return b""

    def _watch(self) -> None:
        terminated = False
        warned = 0.0
        while True:
            # Count ticks, not clock time, so that suspending the process isn't taken for a stall.
            time.sleep(TICK)
            signals = self._new_signals()
            terminated |= signal.SIGTERM in signals
            calls = list(self.calls)
            for call in calls:
                call.tick()
                call.interrupted |= signal.SIGINT in signals
            longest = max(calls, key=lambda call: call.seconds, default=None)
            if longest is None or longest.seconds < warned:
                warned = 0.0
            if longest is not None and longest.seconds:
                warned = _react(longest, terminated, warned)


def _react(call: StallWatch, terminated: bool, warned: float) -> float:
    """Ends the process or warns, if it is time. Returns the seconds at the last warning."""
    stall = f"The storage has not answered for {call.seconds:,.0f} s, at {call.place}."
    limit = stall_timeout()
    if call.seconds >= limit:
        end_process(f"{stall} The job ends after {limit:,.0f} s of that (TFPIPE_STALL_TIMEOUT).")
    if call.seconds >= _GIVEN_UP and call.interrupted:
        end_process(f"{stall} Interrupted.", 128 + signal.SIGINT)
    if call.seconds >= _GIVEN_UP and terminated:
        end_process(f"{stall} SIGTERM ends the job without waiting for it.", 128 + signal.SIGTERM)
    if call.seconds >= (warned + LATER_WARNINGS if warned else min(FIRST_WARNING, limit / 2)):
        print(f"Warning: {stall}", file=sys.stderr, flush=True)
        return call.seconds
    return warned


def end_process(message: str, status: int = 1) -> NoReturn:
    """Ends a process whose main thread is blocked, so that no exception could reach it."""
    with suppress(OSError, ValueError):
        print(f"tfpipe: error: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(status)


def _start_anew() -> None:
    """A forked child has no watching thread, and its signals aren't its parent's."""
    global _watcher
    if _watcher.signal_pipe:
        earlier = signal.set_wakeup_fd(-1)
        if earlier != _watcher.signal_pipe[1]:
            signal.set_wakeup_fd(earlier)
    _watcher = _Watcher()


_watcher = _Watcher()
os.register_at_fork(after_in_child=_start_anew)
