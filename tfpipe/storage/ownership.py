"""One writer for a folder, without file locks, which often don't span a cluster's nodes.

The owner keeps a folder of its own, `.writer/PROCESS`, and rewrites the file `heartbeat` in it.
It also makes its temporary files there. A job that takes over from a silent owner moves that
folder away, so an owner that was only frozen can't rename anything into place.
"""

import errno
import hashlib
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfpipe.console import say
from tfpipe.errors import Error, UsageError
from tfpipe.storage import folders
from tfpipe.storage.retries import patiently, retrying

SILENCE = 30.0  # seconds without a heartbeat, after which an owner counts as dead
_WRITER, _HEARTBEAT = ".writer", "heartbeat"

_claims: dict[Path, Path] = {}


def process_name() -> str:
    """A name that no other call gives, from which `is_running` can find this process."""
    return f"{_machine()}.{os.getpid()}.{_start_time(os.getpid())}.{uuid.uuid4().hex[:6]}"


def is_running(name: str) -> bool | None:
    """Whether the process of a `process_name` lives. None if it is on another machine."""
    parts = name.split(".")
    if len(parts) != 4 or parts[0] != _machine():
        return None
    return _start_time(parts[1]) == parts[2]


def _machine() -> str:
    """An id that is equal wherever process ids mean the same: one boot and pid namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    names = f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return hashlib.sha256(names.encode()).hexdigest()[:8]


def _start_time(pid: int | str) -> str | None:
    with suppress(FileNotFoundError, ProcessLookupError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state == b"Z" else fields[18].decode()
    return None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Holds `folder` for this process. It raises `UsageError` if a live job has it."""
    folder = folder.resolve()
    claim = retrying(folder, lambda: _claim(folder))
    done = threading.Event()

    def beat() -> None:
        while not done.wait(1.0):
            with suppress(OSError):  # a full disk, or a lost claim, shows at the next write
                _write_heartbeat(claim, folder)

    thread = threading.Thread(target=beat, daemon=True, name="tfpipe-heartbeat")
    thread.start()
    _claims[folder] = claim
    try:
        yield
    finally:
        del _claims[folder]
        done.set()
        thread.join()
        patiently(claim, lambda: _remove(claim, folder))
        with suppress(OSError):  # the next owner may be in it already
            claim.parent.rmdir()


def temporary_folder(folder: Path) -> Path:
    """Where to make a file that will be renamed into `folder`."""
    return _claims.get(Path(folders.real_path(folder)), folder) if _claims else folder


def check_still_owned(folder: Path) -> None:
    claim = temporary_folder(folder)
    if claim != folder and not folders.exists(claim / _HEARTBEAT):
        raise Error(
            f"This job no longer holds {folder}: it was deleted, or another job took it over "
            f"while this one was frozen for more than {SILENCE:.0f} s. Nothing was written."
        )


def _claim(folder: Path) -> Path:
    name = process_name()
    prepared = folder / f".tmp-{name}-writer"
    (prepared / name).mkdir(parents=True, exist_ok=True)
    try:
        _write_heartbeat(prepared / name, folder)
        while True:
            try:
                # On any POSIX file system, this fails unless the target is missing or empty.
                prepared.rename(folder / _WRITER)
                return folder / _WRITER / name
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            for other in folders.named_like(folder / _WRITER, "*"):
                _check_dead(other, folder)
                _remove(other, folder)
            time.sleep(0.05)
    finally:
        shutil.rmtree(prepared, ignore_errors=True)


def _check_dead(claim: Path, folder: Path) -> None:
    """Raises `UsageError` if the claim's owner is alive. It may wait for a heartbeat."""
    running, first = is_running(claim.name), _read_heartbeat(claim)
    if running is False or not claim.exists():
        return
    host, _, inode, *_ = [*first.split(), "", "", ""]
    refusal = UsageError(
        f"Another job is writing to {folder}, from {host or 'some host'}. "
        "Wait for it, end it, or use another folder."
    )
    if running and inode == str(folder.stat().st_ino):  # a copied folder has another inode
        raise refusal
    say(f"A job on {host} held {folder}. Waiting up to {SILENCE:.0f} s to see whether it lives.")
    deadline = time.monotonic() + SILENCE
    while time.monotonic() < deadline and claim.exists():
        if _read_heartbeat(claim) not in (first, ""):
            raise refusal
        time.sleep(0.2)


def _write_heartbeat(claim: Path, folder: Path) -> None:
    # Not truncated first, so that it needs no new space and is never seen empty.
    with open(os.open(claim / _HEARTBEAT, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
        file.write(f"{socket.gethostname()} {os.getpid()} {folder.stat().st_ino} {time.time_ns()}")
        file.flush()
        os.fsync(file.fileno())


def _read_heartbeat(claim: Path) -> str:
    """Its content, not its time: NFS caches a file's times, and nodes' clocks differ."""
    with suppress(OSError):
        return (claim / _HEARTBEAT).read_text()
    return ""


def _remove(claim: Path, folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(claim.rename(folder / f".tmp-{process_name()}-writer"), ignore_errors=True)
