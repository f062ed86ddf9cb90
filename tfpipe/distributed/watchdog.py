"""Ends the job if a rank has died, has frozen or waits in a different collective.

Once a second, a thread on each rank tells rank 0 which collective that rank is in, and rank 0 tells
each rank about itself. So rank 0 watches all ranks, and all ranks watch rank 0.
"""

import atexit
import json
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tfpipe.distributed.world import World
from tfpipe.errors import some_names
from tfpipe.storage.faults import FIRST_WARNING, LATER_WARNINGS, TICK, end_process, stall_timeout

_CERTAIN = 5.0  # seconds after which a rank's last report can't just be delayed


class _RankState(NamedTuple):
    """`entered` counts the collectives that a rank has begun. All ranks begin the same ones."""

    host: str
    entered: int = 0
    waits_in: str | None = None
    left: bool = False


@dataclass
class _Peer:
    state: _RankState
    silent: float = 0.0  # seconds since its last report
    waited: float = 0.0  # seconds in the same collective
    unread: bytearray = field(default_factory=bytearray)


_this_rank = _RankState(socket.gethostname())
_watched_thread: int | None = None


def is_running() -> bool:
    return _watched_thread is not None


@contextmanager
def waiting(what: str, now: bool = True) -> Iterator[None]:
    """Reports that this rank is in the collective `what`. `now` is False while it is only traced.

    Only the thread that joined the job counts: other threads' collectives have no fixed order.
    """
    global _this_rank
    if not now or threading.get_ident() != _watched_thread or _this_rank.waits_in:
        yield
        return
    _this_rank = _RankState(_this_rank.host, _this_rank.entered + 1, what)
    try:
        yield
    finally:
        _this_rank = _RankState(_this_rank.host, _this_rank.entered)


def start(world: World, connections: dict[int, socket.socket]) -> None:
    """Starts watching. `connections` has a connection to each watched rank."""
    global _watched_thread
    _watched_thread = threading.get_ident()
    for connection in connections.values():
        connection.setblocking(False)
    _report(connections)
    watch = threading.Thread(target=_watch, args=(world, connections), name="tfpipe-watchdog")
    watch.daemon = True
    watch.start()
    atexit.register(_leave, connections)


def _report(connections: dict[int, socket.socket]) -> None:
    message = json.dumps(_this_rank).encode() + b"\n"
    for connection in list(connections.values()):
        with suppress(OSError):  # the reading side tells whether it is dead or frozen
            connection.send(message)


def _leave(connections: dict[int, socket.socket]) -> None:
    global _this_rank
    _this_rank = _this_rank._replace(left=True)
    _report(connections)


def _watch(world: World, connections: dict[int, socket.socket]) -> None:
    peers = {rank: _Peer(_RankState("an unknown host")) for rank in connections}
    peers[world.rank] = _Peer(_this_rank)
    limit = stall_timeout()
    warned = 0.0
    while connections or not _this_rank.left:
        # Count ticks, not clock time, so that suspending the whole job isn't taken for a stall.
        time.sleep(TICK)
        _report(connections)
        for rank, peer in peers.items():
            before = peer.state
            if rank == world.rank:
                peer.state = _this_rank
            elif rank in connections and not _read(connections[rank], peer):
                del connections[rank]
                if not (peer.state.left or _this_rank.left):
                    time.sleep(TICK)  # so that the launcher reports that rank's own status
                    end_process(f"{_named({rank: peer})} died, so rank {world.rank} ends too.")
            still_waits = before.waits_in and peer.state == before
            peer.waited = peer.waited + TICK if still_waits else 0.0
        fault = _deadlock(peers)
        if fault:
            end_process(fault)
        seconds, stall, first = _stall(peers, world.rank == 0)
        if seconds >= limit:
            end_process(
                f"{stall} The job ends after {limit:,.0f} s of that (TFPIPE_STALL_TIMEOUT)."
            )
        if seconds < warned:
            warned = 0.0
        if seconds >= (warned + LATER_WARNINGS if warned else min(first, limit / 2)):
            warned = seconds
            if world.rank == 1 or world.local_rank == 0:  # rank 0's whole host may be frozen
                print(f"Warning: {stall}", file=sys.stderr, flush=True)


def _read(connection: socket.socket, peer: _Peer) -> bool:
    """Reads the reports that have arrived. Returns False once the other end has closed."""
    peer.silent += TICK
    try:
        while data := connection.recv(2**16):
            *reports, peer.unread = (peer.unread + data).split(b"\n")
            for report in reports:
                with suppress(ValueError):  # cut short by a full buffer
                    peer.state = _RankState(*json.loads(report))
                    peer.silent = 0.0
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _deadlock(peers: dict[int, _Peer]) -> str | None:
    """A message if a rank waits for one that has exited or is in another collective."""
    stuck = {r: p for r, p in peers.items() if p.waited >= _CERTAIN and p.silent < _CERTAIN}
    if not stuck:
        return None
    rank, first = min(stuck.items(), key=lambda item: (item[1].state.entered, item[0]))
    waits = f"{_named({rank: first})} waits in {first.state.waits_in}"
    remedy = "Every rank must take the same steps, and make the same calls to tfpipe."
    for other, peer in peers.items():
        state = peer.state
        if state.left and state.entered < first.state.entered:
            return f"{waits}, but {_named({other: peer})} has ended. {remedy}"
        is_as_far = other in stuck and state.entered == first.state.entered
        if is_as_far and state.waits_in != first.state.waits_in:
            return f"{waits}, but {_named({other: peer})} in {state.waits_in}. {remedy}"
    return None


def _stall(peers: dict[int, _Peer], sees_all: bool) -> tuple[float, str, float]:
    """The seconds that the job has stalled, a message, and the seconds until a first warning."""
    present = {rank: peer for rank, peer in peers.items() if not peer.state.left}
    silent = {rank: peer for rank, peer in present.items() if peer.silent >= 2 * TICK}
    others = {rank: peer for rank, peer in present.items() if rank not in silent}
    waits = sorted({peer.state.waits_in for peer in others.values() if peer.state.waits_in})
    if waits:
        rest = f"The others wait in {' and '.join(waits)}."
    else:
        rest = "The others need it."
    if silent:
        seconds = max(peer.silent for peer in silent.values())
        text = f"{_named(silent)} has not answered for {seconds:,.0f} s. {rest}"
        return seconds, text, FIRST_WARNING
    seconds = max((peer.waited for peer in others.values()), default=0.0) * sees_all
    front = max((peer.state.entered for peer in others.values()), default=0)
    behind = {rank: peer for rank, peer in others.items() if peer.state.entered < front}
    if behind:
        text = f"{_named(behind)} has held the job up for {seconds:,.0f} s. {rest}"
        return seconds, text, FIRST_WARNING
    text = f"all ranks have been in {' and '.join(waits)} for {seconds:,.0f} s."
    # A first step often compiles for a minute or two.
    return seconds, f"{text} One may be compiling, or the network may be down.", LATER_WARNINGS


def _named(peers: dict[int, _Peer]) -> str:
    names = [f"rank {rank} on {peer.state.host}" for rank, peer in sorted(peers.items())]
    return some_names(names, 8)
