"""How ranks find one another without MPI, and notice that one has died.

Rank 0 listens, and leaves its addresses in the cache, which the hosts must share. The others
call it. The connections stay open for the whole job: one that breaks ends every rank.
"""

import atexit
import json
import os
import secrets
import selectors
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tfpipe import cache
from tfpipe.errors import Error, UsageError
from tfpipe.world import World

_PATIENCE = 300.0  # seconds; importing TensorFlow from a busy file system is slow
_GOODBYE = b"."


def meet(world: World) -> list[str]:
    """A free `host:port` for each rank, in rank order."""
    note = cache.cache_root() / "rendezvous-v1" / cache.digest([world.launcher, world.job])
    with socket.socket() as reserved:
        reserved.bind(("", 0))
        join = _host if world.rank == 0 else _call
        peers, lines = join(world, note, reserved.getsockname()[1], time.monotonic() + _PATIENCE)
    for line in lines.values():
        line.settimeout(None)
    threading.Thread(target=_watch, args=(lines,), daemon=True, name="tfpipe-peers").start()
    atexit.register(_leave, list(lines.values()))
    return peers


def _addresses(world: World) -> list[str]:
    if world.local_size == world.size:
        return ["127.0.0.1"]
    wanted = os.environ.get("TFPIPE_INTERFACE")
    found = [
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and (name == wanted if wanted else name != "lo")
    ]
    if not found:
        raise UsageError(f"This host has no IPv4 address on {wanted or 'any interface'}.")
    return found


def _host(
    world: World, note: Path, port: int, deadline: float
) -> tuple[list[str], dict[int, socket.socket]]:
    addresses, token = _addresses(world), secrets.token_hex(16)
    lines: dict[int, socket.socket] = {}
    peers = [f"{addresses[0]}:{port}"] * world.size
    with socket.create_server((addresses[0] if len(addresses) == 1 else "", 0), backlog=1024) as at:
        cache.write_json(note, {"hosts": addresses, "port": at.getsockname()[1], "token": token})
        at.settimeout(1.0)
        while len(lines) < world.size - 1 and time.monotonic() < deadline:
            with suppress(OSError, ValueError, LookupError, TypeError):  # strangers are ignored
                line, (host, _) = at.accept()
                line.settimeout(5.0)
                hello = _receive(line)
                if hello["token"] == token:
                    peers[0] = f"{line.getsockname()[0]}:{port}"
                    peers[hello["rank"]] = f"{host}:{hello['port']}"
                    _send(line, token)
                    lines[hello["rank"]] = line
    note.unlink(missing_ok=True)
    if len(lines) < world.size - 1:
        raise _lost(f"Ranks {sorted(set(range(1, world.size)) - set(lines))} never called", note)
    for line in lines.values():
        _send(line, peers)
    return peers, lines


def _call(
    world: World, note: Path, port: int, deadline: float
) -> tuple[list[str], dict[int, socket.socket]]:
    while time.monotonic() < deadline:
        try:
            os.listdir(note.parent)  # makes NFS forget that the file was missing
            left = json.loads(note.read_bytes())
        except FileNotFoundError:
            left = {"hosts": []}
        for host in left["hosts"]:
            with suppress(OSError, ValueError):  # a killed job's note, or another network
                line = socket.create_connection((host, left["port"]), timeout=3.0)
                line.settimeout(30.0)
                _send(line, {"token": left["token"], "rank": world.rank, "port": port})
                if _receive(line) == left["token"]:
                    line.settimeout(_PATIENCE)
                    return _receive(line), {0: line}
        time.sleep(0.1)
    raise _lost("Rank 0 can't be reached", note)


def _lost(what: str, note: Path) -> Error:
    return Error(
        f"{what} in {_PATIENCE:.0f} s. All hosts must share {note.parents[1]} (set TFPIPE_CACHE) "
        "and a network (set TFPIPE_INTERFACE, for example to ib0)."
    )


def _send(line: socket.socket, value: object) -> None:
    line.sendall(json.dumps(value).encode() + b"\n")


def _receive(line: socket.socket) -> Any:
    with line.makefile("rb", buffering=0) as file:
        return json.loads(file.readline(2**20))


def _watch(lines: dict[int, socket.socket]) -> None:
    with selectors.DefaultSelector() as selector:
        for rank, line in lines.items():
            selector.register(line, selectors.EVENT_READ, rank)
        while selector.get_map():
            for key, _ in selector.select():
                selector.unregister(key.fileobj)
                with suppress(OSError):
                    if lines[key.data].recv(1) == _GOODBYE:
                        continue
                print(f"tfpipe: rank {key.data} died, so this one ends too.", file=sys.stderr)
                os._exit(1)


def _leave(lines: list[socket.socket]) -> None:
    for line in lines:
        with suppress(OSError):
            line.sendall(_GOODBYE)
