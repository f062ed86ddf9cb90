"""How ranks find one another without MPI. All that they send is a line of JSON."""

import itertools
import json
import os
import resource
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil

from tfpipe.distributed.world import World
from tfpipe.errors import Error, UsageError
from tfpipe.parallel import threaded_map
from tfpipe.storage import cache, files, folders, identity, serialization
from tfpipe.storage.handles import FileChanged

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
    _allow_connections(world.size)
    advice = f" in {patience:.0f} s. {_NETWORK}"
    with socket.socket() as reserved:  # it never listens
        reserved.bind(("", 0))
        port = reserved.getsockname()[1]
        if share and world.rank:
            invitation = share(None)
            return _connect_to_rank_0(world, lambda: invitation, port, patience, advice)
        if share:
            return _accept_ranks(world, share, port, patience, advice)

        private = cache.Cache.private()
        entry = private.entry("rendezvous-v2", _launch(world))
        private.prepare(entry.path.parent)
        advice += f" They must share {private.folder.parent} too: set TFPIPE_CACHE."

        def read() -> Any:
            folders.children(entry.path.parent)  # makes NFS forget that the file was missing
            with suppress(FileChanged):
                return entry.read(serialization.read_value)

        def publish(invitation: Any) -> None:
            entry.store(partial(serialization.write_value, invitation))

        if world.rank:
            return _connect_to_rank_0(world, read, port, patience, advice)
        try:
            return _accept_ranks(world, publish, port, patience, advice)
        finally:
            for path in (entry.path, entry.about):
                files.remove(str(path))


def _launch(world: World) -> list[object]:
    """What tells this launch from all others of the user's."""
    if world.size == 1:
        return [socket.gethostname(), os.getpid()]
    if not world.job:
        raise UsageError(
            "Neither the launcher nor a scheduler names this job, so its ranks could be mixed up "
            "with another's. Set TFPIPE_JOB to a text that is equal on all ranks, and new for "
            "each launch."
        )
    return [world.launcher, world.job, world.local_size == world.size and socket.gethostname()]


def _allow_connections(ranks: int) -> None:
    """Rank 0 keeps a connection to each rank, and a back end may keep two more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + ranks + 8
    if needed > hard:
        raise UsageError(
            f"{ranks:,} ranks need {needed:,} open files, and the hard limit is {hard:,}. Have "
            "`ulimit -n` raised for the job."
        )
    ample = 2 * needed + 2 * ranks
    if ample > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(ample, hard), hard))


def _addresses(world: World) -> list[str]:
    """This host's addresses for other ranks to try, with the fastest network first."""
    if world.local_size == world.size:
        return ["127.0.0.1"]
    wanted = os.environ.get("TFPIPE_INTERFACE")
    stats = psutil.net_if_stats()
    speeds = {
        address.address: stats[name].speed if name in stats else 0
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and (name == wanted if wanted else name != "lo")
    }
    if not speeds:
        raise UsageError(f"This host has no IPv4 address on {wanted or 'any interface'}.")
    return sorted(speeds, key=lambda address: -speeds[address])


def _accept_ranks(
    world: World, publish: Callable[[Any], object], port: int, patience: float, advice: str
) -> tuple[list[str], Connections]:
    """Publishes an invitation (a port on each address, and a token), and waits for all ranks."""
    addresses = _addresses(world)
    token = secrets.token_hex(16)
    connections: Connections = {}
    endpoints = {0: {address: f"{address}:{port}" for address in addresses}}

    def admit(connection: socket.socket) -> None:
        with suppress(OSError, ValueError, LookupError, TypeError):  # ignore other programs
            connection.settimeout(5.0)
            hello = receive(connection)
            if secrets.compare_digest(hello["token"], token):
                send(connection, token)
                if "rank" in hello:  # otherwise the caller only tests this address
                    endpoints[hello["rank"]] = hello["endpoints"]
                    connections[hello["rank"]] = connection
                    return
        connection.close()

    with ExitStack() as stack:
        ports = {}
        waiting = stack.enter_context(selectors.DefaultSelector())
        for address in addresses:
            server = stack.enter_context(socket.create_server((address, 0), backlog=4096))
            server.settimeout(1.0)
            waiting.register(server, selectors.EVENT_READ, server)
            ports[address] = server.getsockname()[1]
        publish({"ports": ports, "token": token})
        deadline = time.monotonic() + patience
        while len(connections) < world.size - 1 and time.monotonic() < deadline:
            for ready, _ in waiting.select(1.0):
                with suppress(TimeoutError, ConnectionError):
                    admit(ready.data.accept()[0])
    missing = sorted(set(range(1, world.size)) - set(connections))
    if missing:
        for connection in connections.values():
            connection.close()
        raise Error(f"Ranks {missing} never called{advice}")
    # Skip networks that some ranks can't reach, such as a container bridge on rank 0's host.
    common = [address for address in addresses if all(address in p for p in endpoints.values())]
    if common:
        peers = [endpoints[rank][common[0]] for rank in range(world.size)]
    else:
        peers = []
    for connection in connections.values():
        send(connection, peers)
    return peers, connections


def _connect_to_rank_0(
    world: World, read_invitation: Callable[[], Any], port: int, patience: float, advice: str
) -> tuple[list[str], Connections]:
    """Tries each address in the invitation, and tells rank 0 which of them it can reach."""

    def greet(host: str, **hello: Any) -> socket.socket | None:
        with suppress(OSError, ValueError):  # a killed job's invitation, or another network
            connection = socket.create_connection((host, invitation["ports"][host]), timeout=3.0)
            connection.settimeout(30.0)
            send(connection, {"token": invitation["token"], **hello})
            if receive(connection) == invitation["token"]:
                return connection
        return None

    def own_endpoint(host: str) -> str | None:
        connection = greet(host)
        if connection is None:
            return None
        with connection:
            return f"{connection.getsockname()[0]}:{port}"

    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        invitation = read_invitation()
        hosts = list(invitation["ports"]) if invitation else []
        tried = zip(hosts, threaded_map(own_endpoint, hosts, 16, name="meet"), strict=True)
        endpoints = {host: endpoint for host, endpoint in tried if endpoint}
        fastest = next(iter(endpoints), None)
        connection = None
        if fastest:
            connection = greet(fastest, rank=world.rank, endpoints=endpoints)
        if connection:
            with suppress(OSError, ValueError):
                connection.settimeout(PATIENCE)
                return receive(connection), {0: connection}
        time.sleep(0.1)
    raise Error(f"Rank 0 could not be reached{advice}")


def gather_on_host(world: World, value: Any) -> list[Any]:
    """The JSON values of this host's ranks, by local rank. It needs no back end and no files."""
    name = "\0tfpipe-" + identity.digest([_launch(world), os.geteuid()])
    deadline = time.monotonic() + PATIENCE
    try:
        with socket.socket(socket.AF_UNIX) as local_socket:
            if world.local_rank:
                while local_socket.connect_ex(name):
                    if time.monotonic() > deadline:
                        raise TimeoutError("local rank 0 is missing")
                    time.sleep(0.05)
                if not _is_own_users(local_socket):
                    raise PermissionError("another user's program has taken their socket")
                local_socket.settimeout(PATIENCE)
                send(local_socket, [world.local_rank, value])
                return receive(local_socket)
            local_socket.bind(name)
            local_socket.listen(world.local_size)
            local_socket.settimeout(PATIENCE)
            callers = filter(_is_own_users, iter(lambda: local_socket.accept()[0], None))
            connections = list(itertools.islice(callers, world.local_size - 1))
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


def _is_own_users(connection: socket.socket) -> bool:
    """A socket without a file has no permissions, so any user of the host could be there."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def send(connection: socket.socket, value: object) -> None:
    connection.sendall(json.dumps(value).encode() + b"\n")


def receive(connection: socket.socket, most: int = 2**20) -> Any:
    with connection.makefile("rb", buffering=0) as file:
        return json.loads(file.readline(most))
