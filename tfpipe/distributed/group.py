"""Ranks that work together: they gather, broadcast and compare values.

There is one interface, with three transports. `SocketGroup` needs neither MPI nor TensorFlow,
`TorchGroup` uses PyTorch's process group, and `job.CollectiveGroup` the back end of `tfpipe.init`.
"""

import abc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from tfpipe.distributed import messages, rendezvous
from tfpipe.distributed.world import World, torch_distributed
from tfpipe.errors import DataError, Error, UsageError, indented_lines
from tfpipe.storage import identity

T = TypeVar("T")
_ERROR_TYPES = {kind.__name__: kind for kind in (DataError, UsageError)}
_LONGEST_FAULT = 20_000  # characters

RANKS_DIFFER = (
    "The ranks differ, so they would lose or repeat examples, or wait for each other. "
    "Give every rank the same files, seed and options."
)


@messages.sendable
class _Fault(NamedTuple):
    """What a rank sends in place of its result."""

    error_type: str
    text: str


class Group(abc.ABC):
    """All ranks make the same calls in the same order. Each call waits for all of them.

    A fault in one rank's work is raised on every rank. `name` says in a stall's report which call
    the ranks wait in.
    """

    def __init__(self, world: World) -> None:
        self.world = world

    def gather(self, value: T, name: str = "results") -> list[T]:
        """Every rank's value, in rank order."""
        return self.each(lambda: value, name)

    def each(self, work: Callable[[], T], name: str = "results") -> list[T]:
        """Runs `work` on every rank, and returns all their results."""
        if self.world.size == 1:
            return [work()]
        with _reporting_faults(lambda fault: self._gather_bytes(fault, name)):
            message = messages.encode(work())
        gathered = self._gather_bytes(message, name)
        return [_result_of(rank, message) for rank, message in enumerate(gathered)]

    def from_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone, and returns its result on every rank."""
        if self.world.size == 1:
            return work()
        message = b""
        if self.world.rank == 0:
            with _reporting_faults(self._broadcast_bytes):
                message = messages.encode(work())
        return _result_of(0, self._broadcast_bytes(message))

    def check_same(self, facts: identity.Identity, problem: str) -> None:
        """Raises `UsageError` on all ranks, unless each has the same `facts` as rank 0."""
        first, *others = self.gather(dict(facts), "settings")
        lines: dict[str, str] = {}
        for rank, of_rank in enumerate(others, 1):
            for key, ours, theirs in identity.differences(first, of_rank, absent="none"):
                lines.setdefault(key, f"{key}: rank 0 has {ours}, and rank {rank} has {theirs}")
        if lines:
            raise UsageError(problem + indented_lines(list(lines.values())))

    @abc.abstractmethod
    def _gather_bytes(self, message: bytes, name: str) -> list[Any]:
        """Every rank's message, as a buffer that may have padding at its end."""

    def _broadcast_bytes(self, message: bytes) -> Any:
        """Rank 0's message, likewise. It is gathered, so that rank 0 learns of a dead rank."""
        gathered = self._gather_bytes(message or messages.encode(None), "broadcast")
        for rank, of_rank in enumerate(gathered[1:], 1):
            _result_of(rank, of_rank)
        return gathered[0]


@contextmanager
def _reporting_faults(send: Callable[[bytes], object]) -> Iterator[None]:
    """Sends an exception to the ranks that wait for this one's result, and raises it here too."""
    try:
        yield
    except Exception as error:
        text = str(error) if isinstance(error, Error) else repr(error)
        with suppress(Error):  # rank 0 may have died
            send(messages.encode(_Fault(type(error).__name__, text[:_LONGEST_FAULT])))
        raise


def _result_of(rank: int, message: Any) -> Any:
    result = messages.decode(message)
    if isinstance(result, _Fault):
        raise _ERROR_TYPES.get(result.error_type, Error)(f"Rank {rank}: {result.text}")
    return result


class SocketGroup(Group):
    """Every message goes through rank 0. Without arguments, it is a group of this process alone."""

    def __init__(
        self, world: World | None = None, peers: dict[int, Connection] | None = None
    ) -> None:
        super().__init__(world or World())
        self._peers = peers or {}

    def _gather_bytes(self, message: bytes, name: str) -> list[Any]:
        if self.world.rank == 0:
            gathered = [message, *map(self._receive, sorted(self._peers))]
            self._send(messages.encode(gathered))
            return gathered
        self._send(message)
        return _result_of(0, self._receive(0))

    def _send(self, message: bytes) -> None:
        for peer in self._peers.values():
            with suppress(OSError):  # a rank that has died is noticed at the next receive
                peer.send_bytes(message)

    def _receive(self, rank: int) -> bytes:
        with suppress(OSError, EOFError):
            return self._peers[rank].recv_bytes()
        return messages.encode(_Fault("", "It ended before its work was done. Start again."))


class TorchGroup(Group):
    """The ranks of PyTorch's process group. Its own `all_gather_object` would unpickle."""

    def __init__(self) -> None:
        self._distributed = torch_distributed()
        super().__init__(World(self._distributed.get_rank(), self._distributed.get_world_size()))

    def total(self, tensor: Any) -> Any:
        """The sum over the ranks, on the tensor's device. NCCL doesn't make the host wait."""
        summed = tensor.to(self._device_for(tensor), copy=True)
        self._distributed.all_reduce(summed)
        return summed.to(tensor.device)

    def _device_for(self, tensor: Any) -> Any:
        """The tensor's own, if the back end works there."""
        backends = self._distributed.get_backend_config()  # such as "cuda:nccl"
        if f"{tensor.device.type}:" in backends:
            return tensor.device
        return backends.partition(":")[0]

    def _gather_bytes(self, message: bytes, name: str) -> list[Any]:
        import torch

        sizes = torch.zeros(self.world.size, dtype=torch.int64)
        sizes[self.world.rank] = len(message)
        padded = bytearray(message.ljust(int(self.total(sizes).max())))
        own = torch.frombuffer(padded, dtype=torch.uint8).to(self._device_for(sizes))
        gathered = [torch.empty_like(own) for _ in sizes]
        self._distributed.all_gather(gathered, own)
        return [tensor.numpy(force=True) for tensor in gathered]


@contextmanager
def connect(world: World, caller: str) -> Iterator[Group]:
    """Connects the ranks. `caller` is the function that all of them must call, for the error."""
    try:
        sockets = rendezvous.meet(world)[1] if world.size > 1 else {}
    except Error as error:
        raise Error(f"Every rank of the job must call {caller}. {error}") from None
    with ExitStack() as stack:
        peers = {}
        for rank, socket in sockets.items():
            socket.settimeout(None)
            peers[rank] = stack.enter_context(Connection(socket.detach()))
        yield SocketGroup(world, peers)
