"""The signals that ask a run to save and stop. `tfpipe train` catches them before slow imports."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPPED = 75  # EX_TEMPFAIL in sysexits.h: run the same command again
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

stop_requested = threading.Event()


@contextmanager
def catching_stop_signals() -> Iterator[None]:
    """Inside, SIGTERM and SIGUSR1 only set `stop_requested`."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets no other thread handle signals
        return
    before = [signal.signal(number, lambda *_: stop_requested.set()) for number in _SIGNALS]
    try:
        yield
    except SystemExit as stop:
        if stop.code == STOPPED:  # once one rank has exited, the launcher sends the others SIGTERM
            before = [signal.SIG_IGN] * len(_SIGNALS)
        raise
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)
