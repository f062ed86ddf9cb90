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

Connections = dict[int, socket.socket]  # by the rank at the other end

PATIENCE = 300.0  # seconds; importing TensorFlow from a busy file system is slow
_NETWORK = "All hosts must share a network: set TFPIPE_INTERFACE, for example to ib0."


def meet(
    world: World, patience: float = PATIENCE, share: Callable[[Any], Any] | None = None
) -> tuple[list[str], Connections]:
    """Connects every rank to rank 0.

    Args:
        share: Gives all ranks rank 0's value. Without it, rank 0 leaves its addresses in the
            cache, which the hosts must then share.

    Returns:
        A free `host:port` for each rank, on the fastest network of rank 0's that all can reach
        (none if there is no such network), and this rank's connections.
    """
    path = cache.cache_root() / "rendezvous-v1" / cache.digest([world.launcher, world.job])
    advice = f" in {patience:.0f} s. {_NETWORK}"
    if not share:
        advice += f" They must share {path.parents[1]} too: set TFPIPE_CACHE."

    def read() -> Any:
        with suppress(FileNotFoundError):
            os.listdir(path.parent)  # makes NFS forget that the file was missing
            return json.loads(path.read_bytes())
        return {"hosts": []}

    with socket.socket() as reserved:
        reserved.bind(("", 0))
        port = reserved.getsockname()[1]
        if world.rank:
            invitation = share(None) if share else None
            return _connect_to_rank_0(world, lambda: invitation or read(), port, patience, advice)
        try:
            publish = share or (lambda invitation: cache.write_json(path, invitation))
            return _accept_ranks(world, publish, port, patience, advice)
        finally:
            if not share:
                path.unlink(missing_ok=True)


def _addresses(world: World) -> list[str]:
    """This host's addresses for other ranks to try, with the fastest network first."""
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


def _accept_ranks(
    world: World, publish: Callable[[Any], object], port: int, patience: float, advice: str
) -> tuple[list[str], Connections]:
    """Publishes an invitation (addresses, a port and a token), and waits for the other ranks."""
    addresses, token = _addresses(world), secrets.token_hex(16)
    connections: Connections = {}
    endpoints = {0: {address: f"{address}:{port}" for address in addresses}}
    interface = addresses[0] if len(addresses) == 1 else ""
    with socket.create_server((interface, 0), backlog=4096) as server:
        publish({"hosts": addresses, "port": server.getsockname()[1], "token": token})
        server.settimeout(1.0)
        deadline = time.monotonic() + patience
        while len(connections) < world.size - 1 and time.monotonic() < deadline:
            with suppress(OSError, ValueError, LookupError, TypeError):  # ignore other programs
                connection, _ = server.accept()
                connection.settimeout(5.0)
                hello = receive(connection)
                if hello["token"] == token:
                    send(connection, token)
                    if "rank" in hello:  # otherwise the caller only tests this address
                        endpoints[hello["rank"]] = hello["endpoints"]
                        connections[hello["rank"]] = connection
    if missing := sorted(set(range(1, world.size)) - set(connections)):
        for connection in connections.values():
            connection.close()
        raise Error(f"Ranks {missing} never called{advice}")
    # Skip networks that some ranks can't reach, such as a container bridge on rank 0's host.
    common = [address for address in addresses if all(address in p for p in endpoints.values())]
    peers = [endpoints[rank][common[0]] for rank in range(world.size)] if common else []
    for connection in connections.values():
        send(connection, peers)
    return peers, connections


def _connect_to_rank_0(
    world: World, read_invitation: Callable[[], Any], port: int, patience: float, advice: str
) -> tuple[list[str], Connections]:
    """Tries each address in the invitation, and tells rank 0 which of them it can reach."""

    def greet(host: str, **hello: Any) -> socket.socket | None:
        with suppress(OSError, ValueError):  # a killed job's invitation, or another network
            connection = socket.create_connection((host, invitation["port"]), timeout=3.0)
            connection.settimeout(30.0)
            send(connection, {"token": invitation["token"], **hello})
            if receive(connection) == invitation["token"]:
                return connection
        return None

    def own_endpoint(host: str) -> str | None:
        if (connection := greet(host)) is None:
            return None
        with connection:
            return f"{connection.getsockname()[0]}:{port}"

    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        invitation = read_invitation()
        hosts = invitation["hosts"]
        tried = zip(hosts, threaded(own_endpoint, hosts, 16, name="meet"), strict=True)
        endpoints = {host: endpoint for host, endpoint in tried if endpoint}
        fastest = next(iter(endpoints), None)
        if fastest and (connection := greet(fastest, rank=world.rank, endpoints=endpoints)):
            with suppress(OSError, ValueError):
                connection.settimeout(PATIENCE)
                return receive(connection), {0: connection}
        time.sleep(0.1)
    raise Error(f"Rank 0 could not be reached{advice}")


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
            connections = [own.accept()[0] for _ in range(world.local_size - 1)]
        values = dict([(0, value), *map(receive, connections)])
        result = [values[rank] for rank in range(world.local_size)]
        for connection in connections:
            with connection:
                send(connection, result)
        return result
    except (OSError, ValueError) as error:
        raise Error(
            f"The {world.local_size} ranks on {socket.gethostname()} could not agree on their GPUs "
            f"({error}). All must call tfpipe.init(), in one network namespace."
        ) from error


def send(connection: socket.socket, value: object) -> None:
    connection.sendall(json.dumps(value).encode() + b"\n")


def receive(connection: socket.socket, most: int = 2**20) -> Any:
    with connection.makefile("rb", buffering=0) as file:
        return json.loads(file.readline(most))
