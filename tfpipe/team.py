"""Ranks that share a piece of work, without MPI or TensorFlow. A fault on one is raised on all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tfpipe import rendezvous
from tfpipe.errors import DataError, Error, UsageError
from tfpipe.storage import cache
from tfpipe.world import World

_KINDS = {kind.__name__: kind for kind in (DataError, UsageError)}


@dataclass(frozen=True)
class Team:
    """All ranks make the same calls in the same order. Each call waits for all of them."""

    world: World = field(default_factory=World)
    connections: rendezvous.Connections = field(default_factory=dict)

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on every rank, and returns all their results, which are small JSON values."""
        try:
            result = work()
        except Exception as error:
            text = str(error) if isinstance(error, Error) else repr(error)
            with suppress(Error):
                self._exchange({"kind": type(error).__name__, "fault": text[:20_000]})
            raise
        answers = self._exchange({"result": result})
        return [answer["result"] for answer in answers]

    def first(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on rank 0 alone, and returns its result on every rank."""
        return self.each(work if self.world.rank == 0 else lambda: None)[0]

    def check_same(self, facts: object, fault: str) -> None:
        """Raises `UsageError(fault)` unless all ranks have the same `facts`."""
        if len(set(self.each(lambda: cache.digest(facts)))) > 1:
            raise UsageError(fault)

    def _exchange(self, answer: dict[str, Any]) -> list[dict[str, Any]]:
        def receive(rank: int) -> Any:
            with suppress(OSError, ValueError):
                return rendezvous.receive(self.connections[rank], 2**28)
            return {"kind": "", "fault": "It ended before its work was done. Start again."}

        def send(value: object) -> None:
            for connection in self.connections.values():
                with suppress(OSError):  # a rank that has died is noticed at the next receive
                    rendezvous.send(connection, value)

        if self.world.rank:
            send(answer)
            answers = receive(0)
        else:
            answers = [answer, *map(receive, sorted(self.connections))]
            faults = ({"rank": rank, **a} for rank, a in enumerate(answers) if "fault" in a)
            send(answers := next(faults, answers))
        if isinstance(answers, dict):
            kind = _KINDS.get(answers["kind"], Error)
            raise kind(f"Rank {answers.get('rank', 0)}: {answers['fault']}")
        return answers


@contextmanager
def assembled(world: World, name: str) -> Iterator[Team]:
    """Connects the ranks. `name` is the function that all of them must call, for the error."""
    try:
        connections = rendezvous.meet(world)[1] if world.size > 1 else {}
    except Error as error:
        raise Error(f"Every rank of the job must call {name}. {error}") from None
    try:
        for connection in connections.values():
            connection.settimeout(None)
        yield Team(world, connections)
    finally:
        for connection in connections.values():
            connection.close()
