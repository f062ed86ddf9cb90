"""Writing without loss: atomic writes, one writer for a folder, and which files may be replaced.

File locks often don't span a cluster's nodes, so a folder's owner keeps a folder of its own,
`.writer/PROCESS`, and rewrites the file `heartbeat` in it. It also makes its temporary files there.
A job that takes over from a silent owner moves that folder away, so an owner that was only frozen
can't rename anything into place.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfpipe.console import say
from tfpipe.errors import DataError, Error, UsageError
from tfpipe.storage import PathLike, folders
from tfpipe.storage.faults import retrying, storage_call

Write = Callable[[Path], object]  # writes a whole file at the given path

_ABANDONED = 7 * 24 * 3600  # seconds without a write, for another machine's temporary file

SILENCE = 30.0  # seconds without a heartbeat, after which an owner counts as dead
_WRITER = ".writer"
_HEARTBEAT = "heartbeat"

_claims: dict[Path, Path] = {}

OVERWRITE = "Use another name, or overwrite=True (--overwrite)."


@contextmanager
def atomic(path: PathLike, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` once the block has ended without an error.

    Args:
        replace: If false, a file that another process made meanwhile stays. Replacing it would
            break that process's open handles on NFS.
    """
    path = Path(path)
    storage_call(path.parent, lambda: path.parent.mkdir(parents=True, exist_ok=True))
    # Hidden from globs, and with the same suffix, by which libraries choose a format.
    name = f".tmp-{process_name()}-{path.name}"
    temporary = _temporary_folder(path.parent) / name
    try:
        yield temporary
        with storage_call(path, lambda: open(temporary, "rb")) as file:
            os.fsync(file.fileno())
        check_still_owned(path.parent)
        if replace:
            os.replace(temporary, path)
        else:
            _keep_first(temporary, path)
    except OSError as error:
        check_still_owned(path.parent)
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _keep_first(temporary: Path, path: Path) -> None:
    """Gives the temporary file its name, unless another process has made that file first."""
    try:
        os.link(temporary, path)
    except OSError:
        if not folders.exists(path):  # a file system without hard links
            os.replace(temporary, path)


def remove_leftovers(folder: Path) -> None:
    """Deletes what killed writers left, and nothing that a writer may still be using."""
    for child in folders.children(folder, hidden=True):
        if not child.name.startswith(".tmp-"):
            continue
        running = is_running(child.name.split("-")[1])
        with suppress(OSError, DataError):
            old = time.time() - child.path.stat().st_mtime > _ABANDONED
            if running is False or (running is None and old):
                if child.is_folder:
                    shutil.rmtree(child.path)
                else:
                    child.path.unlink()


def write(path: PathLike, write_file: Write, replace: bool = True) -> None:
    """Writes a file with `atomic`, and does so again after a passing fault."""

    def attempt() -> None:
        with atomic(path, replace) as temporary:
            write_file(temporary)

    retrying(path, attempt)


def write_bytes(path: PathLike, data: bytes) -> None:
    write(path, lambda temporary: temporary.write_bytes(data))


def write_json(path: PathLike, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds `folder` for this process. If another job takes it over, `atomic` writes fail."""
    with _claimed(folder):
        remove_leftovers(folder)
        yield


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
def _claimed(folder: Path) -> Iterator[None]:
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
        storage_call(claim, lambda: _remove_claim(claim, folder))
        with suppress(OSError):  # the next owner may be in it already
            claim.parent.rmdir()


def _temporary_folder(folder: Path) -> Path:
    """Where to make a file that will be renamed into `folder`."""
    if not _claims:
        return folder
    return _claims.get(Path(folders.real_path(folder)), folder)


def check_still_owned(folder: Path) -> None:
    claim = _temporary_folder(folder)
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
                _remove_claim(other, folder)
            time.sleep(0.05)
    finally:
        shutil.rmtree(prepared, ignore_errors=True)


def _check_dead(claim: Path, folder: Path) -> None:
    """Raises `UsageError` if the claim's owner is alive. It may wait for a heartbeat."""
    running = is_running(claim.name)
    heartbeat = _read_heartbeat(claim)
    if running is False or not claim.exists():
        return
    host, _, inode, *_ = [*heartbeat.split(), "", "", ""]
    refusal = UsageError(
        f"Another job is writing to {folder}, from {host or 'some host'}. "
        "Wait for it, end it, or use another folder."
    )
    if running and inode == str(folder.stat().st_ino):  # a copied folder has another inode
        raise refusal
    say(f"A job on {host} held {folder}. Waiting up to {SILENCE:.0f} s to see whether it lives.")
    deadline = time.monotonic() + SILENCE
    while time.monotonic() < deadline and claim.exists():
        if _read_heartbeat(claim) not in (heartbeat, ""):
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


def _remove_claim(claim: Path, folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(claim.rename(folder / f".tmp-{process_name()}-writer"), ignore_errors=True)


def check_replaceable(
    outputs: Iterable[PathLike],
    inputs: Iterable[PathLike],
    is_own: Callable[[Path], bool],
    overwrite: bool = False,
    remedy: str = OVERWRITE,
) -> None:
    """Raises `UsageError` if writing `outputs` would destroy anything of the user's.

    An input is never replaced, under any name. Another file is, if `is_own` recognises it as
    tfpipe's earlier result, or with `overwrite`.
    """
    existing = [Path(path) for path in outputs if folders.exists(path)]
    check_not_inputs(existing, inputs)
    for path in existing:
        if overwrite:
            continue
        is_empty_or_own = folders.is_file(path) and (not folders.stamp(path)[0] or is_own(path))
        if not is_empty_or_own:
            raise UsageError(f"{path} is no result of tfpipe's, and would be lost. {remedy}")


def check_not_inputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    existing = [path for path in outputs if folders.exists(path)]
    if not existing:
        return
    read = {_inode(path) for path in inputs if folders.exists(path)}
    for path in existing:
        if _inode(path) in read:
            raise UsageError(f"{path} is one of the inputs, and would be lost. Use another name.")


def _inode(path: PathLike) -> tuple[int, int]:
    status = storage_call(path, lambda: os.stat(path))
    return status.st_dev, status.st_ino


@contextmanager
def best_effort_lock(lock: Path) -> Iterator[None]:
    """A lock that only saves work. Where locks fail, all enter, so no result may depend on it."""
    # Unlike `flock`, an OFD lock spans nodes on GPFS. Unlike `lockf`, it also excludes threads.
    whole_file = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    with storage_call(lock, lambda: open(lock, "ab")) as file:
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW, whole_file)
        try:
            yield
        finally:
            with suppress(OSError):  # closing isn't enough if a child was forked meanwhile
                unlock = struct.pack("hhqqi", fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, unlock)
