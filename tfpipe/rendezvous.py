"""How ranks find one another without MPI. All that they send is a line of JSON."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from tfpipe.errors import Error, UsageError
from tfpipe.parallel import threaded
from tfpipe.storage import cache
from tfpipe.world import World

Lines = dict[int, socket.socket]  # connections, by the rank at the other end

PATIENCE = 300.0  # seconds; importing TensorFlow from a busy file system is slow
_NETWORK = "All hosts must share a network: set TFPIPE_INTERFACE, for example to ib0."


def meet(
    world: World, patience: float = PATIENCE, share: Callable[[Any], Any] | None = None
) -> tuple[list[str], Lines]:
    """Connects every rank to rank 0.

    Args:
        share: Gives all ranks rank 0's value. Without it, rank 0 leaves its addresses in the
            cache, which the hosts must then share.

    Returns:
        A free `host:port` for each rank, on the fastest network of rank 0's that all can reach
        (none if there is no such network), and this rank's connections.
    """
    path = cache.cache_root() / "rendezvous-v1" / cache.digest([world.launcher, world.job])
    lost = f" in {patience:.0f} s. {_NETWORK}"
    if not share:
        lost += f" They must share {path.parents[1]} too: set TFPIPE_CACHE."

    def read() -> Any:
        with suppress(FileNotFoundError):
            os.listdir(path.parent)  # makes NFS forget that the file was missing
            return json.loads(path.read_bytes())
        return {"hosts": []}

    with socket.socket() as reserved:
        reserved.bind(("", 0))
        port = reserved.getsockname()[1]
        if world.rank:
            note = share(None) if share else None
            return _call(world, lambda: note or read(), port, patience, lost)
        try:
            publish = share or (lambda note: cache.write_json(path, note))
            return _host(world, publish, port, patience, lost)
        finally:
            if not share:
                path.unlink(missing_ok=True)


def _addresses(world: World) -> list[str]:
    """The fastest first."""
    if world.local_size == world.size:
        return ["127.0.0.1"]
    wanted, stats = os.environ.get("TFPIPE_INTERFACE"), psutil.net_if_stats()
    found = {
        address.address: stats[name].speed if name in stats else 0
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and (name == wanted if wanted else name != "lo")
    }
    if not found:
        raise UsageError(f"This host has no IPv4 address on {wanted or 'any interface'}.")
    return sorted(found, key=lambda address: -found[address])


def _host(
    world: World, publish: Callable[[Any], object], port: int, patience: float, lost: str
) -> tuple[list[str], Lines]:
    addresses, token = _addresses(world), secrets.token_hex(16)
    lines: Lines = {}
    places = {0: {address: f"{address}:{port}" for address in addresses}}
    with socket.create_server((addresses[0] if len(addresses) == 1 else "", 0), backlog=4096) as at:
        publish({"hosts": addresses, "port": at.getsockname()[1], "token": token})
        at.settimeout(1.0)
        deadline = time.monotonic() + patience
        while len(lines) < world.size - 1 and time.monotonic() < deadline:
            with suppress(OSError, ValueError, LookupError, TypeError):  # strangers are ignored
                line, _ = at.accept()
                line.settimeout(5.0)
                hello = receive(line)
                if hello["token"] == token:
                    send(line, token)
                    if "rank" in hello:  # else it only tries this address
                        places[hello["rank"]], lines[hello["rank"]] = hello["places"], line
    if missing := sorted(set(range(1, world.size)) - set(lines)):
        for line in lines.values():
            line.close()
        raise Error(f"Ranks {missing} never called{lost}")
    # A container bridge, say, is reached from rank 0's own host alone.
    common = [address for address in addresses if all(address in p for p in places.values())]
    peers = [places[rank][common[0]] for rank in range(world.size)] if common else []
    for line in lines.values():
        send(line, peers)
    return peers, lines


def _call(
    world: World, read_note: Callable[[], Any], port: int, patience: float, lost: str
) -> tuple[list[str], Lines]:
    def greet(host: str, **hello: Any) -> socket.socket | None:
        with suppress(OSError, ValueError):  # a killed job's note, or another network
            line = socket.create_connection((host, note["port"]), timeout=3.0)
            line.settimeout(30.0)
            send(line, {"token": note["token"], **hello})
            if receive(line) == note["token"]:
                return line
        return None

    def own_place(host: str) -> str | None:
        if (line := greet(host)) is None:
            return None
        with line:
            return f"{line.getsockname()[0]}:{port}"

    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        note = read_note()
        tried = zip(note["hosts"], threaded(own_place, note["hosts"], 16, name="meet"), strict=True)
        places = {host: place for host, place in tried if place}
        if places and (line := greet(next(iter(places)), rank=world.rank, places=places)):
            with suppress(OSError, ValueError):
                line.settimeout(PATIENCE)
                return receive(line), {0: line}
        time.sleep(0.1)
    raise Error(f"Rank 0 could not be reached{lost}")


def gather_on_host(world: World, value: Any) -> list[Any]:
    """The JSON values of this host's ranks, by local rank. It needs no back end and no files."""
    name = "\0tfpipe-" + cache.digest([world.launcher, world.job, os.getuid()])
    deadline = time.monotonic() + PATIENCE
    try:
        with socket.socket(socket.AF_UNIX) as own:
            if world.local_rank:
                while own.connect_ex(name):
                    if time.monotonic() > deadline:
                        raise TimeoutError("local rank 0 is missing")
                    time.sleep(0.05)
                own.settimeout(PATIENCE)
                send(own, [world.local_rank, value])
                return receive(own)
            own.bind(name)
            own.listen(world.local_size)
            own.settimeout(PATIENCE)
            lines = [own.accept()[0] for _ in range(world.local_size - 1)]
        values = dict([(0, value), *map(receive, lines)])
        result = [values[rank] for rank in range(world.local_size)]
        for line in lines:
            with line:
                send(line, result)
        return result
    except (OSError, ValueError) as error:
        raise Error(
            f"The {world.local_size} ranks on {socket.gethostname()} could not agree on their GPUs "
            f"({error}). All must call tfpipe.init(), in one network namespace."
        ) from error


def send(line: socket.socket, value: object) -> None:
    line.sendall(json.dumps(value).encode() + b"\n")


def receive(line: socket.socket, most: int = 2**20) -> Any:
    with line.makefile("rb", buffering=0) as file:
        return json.loads(file.readline(most))
