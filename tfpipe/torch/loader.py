"""`Loader`: a pipeline in the place of PyTorch's `DataLoader`."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tfpipe.arguments import check_int
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import UnsizedPlan
from tfpipe.distributed.group import RANKS_DIFFER, TorchGroup
from tfpipe.distributed.world import current_world, torch_distributed
from tfpipe.errors import UsageError, indented_lines
from tfpipe.feed import gpus, tensors
from tfpipe.parallel import refusing_forks
from tfpipe.storage import identity
from tfpipe.storage.serialization import check_version
from tfpipe.torch import means

_MOST_LOOKS = 200  # in a row; more are a training loop on `next(iter(loader))`
_STATE_VERSION = 1


class Loader(IterableDataset):
    """This rank's batches of `data`, as tensors. Text stays a NumPy array of bytes.

    - `epochs`: The epochs of one loop over the loader, for a program that has no loop over epochs.
      By default, each loop gives the next epoch, as with a `DataLoader`.
    - `device`: Where the tensors are. For a GPU, a thread pins and copies the next batches during
      the step. By default they stay on the host, and are pinned if the process uses CUDA.

    A look at the first batch, as with `next(iter(loader))`, doesn't count: the next loop starts
    with it again. In a `DataLoader`'s worker, a loop raises `UsageError`.
    """

    batch_sampler = None  # Lightning asks whatever has a `sampler`

    def __init__(self, data: Pipeline, epochs: int | None = None, device: Any = None) -> None:
        if not isinstance(data, Pipeline):
            raise UsageError(
                f"Loader takes a pipeline, not {type(data).__name__}. For a Dataset, pass "
                "tfpipe.from_source(dataset, global_batch_size=...)."
            )
        if epochs is not None:
            check_int("epochs", epochs)
        self.data = data
        self.epochs = epochs
        self.device = None if device is None else torch.device(device)
        self._step = 0
        self._start = 0  # of the next loop
        self._stop: int | None = None  # of the next loop, where that isn't a whole loop's end
        self._is_restored = False
        self._looks = 0
        self._open_loops = 0
        self._has_compared = False
        self._keep_tensorflow_off_gpus()

    def __len__(self) -> int:
        """The steps of a whole loop, which are the same on every rank."""
        return (self.epochs or 1) * self.data.steps_per_epoch

    @property
    def step(self) -> int:
        """The number of batches that loops have taken, counted from the run's start."""
        return self._step

    @property
    def epoch(self) -> int:
        """The number of epochs that are finished."""
        step = self._start if self._looks else self._step
        return step // self.data.steps_per_epoch

    @property
    def sampler(self) -> "Loader":
        """The loader itself, for Lightning and others that call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop the one with that number. A restored step within it is kept."""
        check_int("epoch", epoch, 0)
        start = int(epoch) * len(self)
        self._stop = start + len(self)
        self._looks = 0
        if not (self._is_restored and start <= self._start <= self._stop):
            self._start = start

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise UsageError(
                "Each worker of a DataLoader would give all of a Loader's examples. Use the Loader "
                "in place of the DataLoader: it has threads and workers of its own."
            )
        return refusing_forks(self._loop())

    def _loop(self) -> Generator[Any, None, None]:
        self._count_look()
        start = self._start
        stop = self._stop or start - start % len(self) + len(self)
        data = self._for_this_rank()
        batches: Any = data.batches(stop // data.steps_per_epoch, start)
        on_device = tensors.on_device(batches, self.device, data._reader.background)
        before = self._step
        self._open_loops += 1
        try:
            with closing(batches), closing(on_device):
                for taken, batch in enumerate(on_device, 1):
                    self._step = start + taken
                    if taken > 1:  # after a break, a run goes on, and an epoch is over
                        self._go_on_at(self._step if self.epochs else stop)
                    yield batch
            self._go_on_at(stop)
        finally:
            self._open_loops -= 1
            if self._open_loops and self._looks:  # a look from inside another loop
                self._step = before

    def _go_on_at(self, step: int) -> None:
        self._start = step
        self._stop = None
        self._is_restored = False
        self._looks = 0

    def _count_look(self) -> None:
        self._looks += 1
        if self._looks > _MOST_LOOKS and self.data.plan.shuffle and len(self) > 1:
            raise UsageError(
                "next(iter(loader)) gives the same batch each time. Keep the iterator, or use a "
                "for loop."
            )

    def _for_this_rank(self) -> Pipeline:
        """Lightning and `spawn` start the ranks after the pipeline was built."""
        self._keep_tensorflow_off_gpus()
        built_for = self.data.world
        world = current_world()
        if not built_for.is_found or (built_for.rank, built_for.size) == (world.rank, world.size):
            return self.data
        if isinstance(self.data.plan, UnsizedPlan):
            raise UsageError(
                "This stream was built before the ranks started, so each would read all of it. "
                "Build it on each rank, as in Lightning's train_dataloader(), or pass world=."
            )
        self.data = replace(self.data, world=world)
        return self.data

    def _keep_tensorflow_off_gpus(self) -> None:
        if self.data.parser or self.data.maps:
            gpus.hide_from_tensorflow()

    def state_dict(self) -> dict[str, Any]:
        """Returns the `step`, the data's `fingerprint` and a `version`, alike on every rank."""
        fingerprint = identity.as_stored(self._fingerprint)
        return {"version": _STATE_VERSION, "step": self._step, "fingerprint": fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on after the state's step, on any number of ranks.

        It raises `UsageError` if the state is of other data or options. Only `without` may differ.
        """
        if not isinstance(state, Mapping) or not {"step", "fingerprint"} <= state.keys():
            raise UsageError("This is no Loader's state, which has a step and a fingerprint.")
        check_version("The loader's state", state.get("version", 1), _STATE_VERSION)
        check_int("step", state["step"], 0)
        now = identity.as_stored(self._fingerprint) | {"without": identity.ANY}
        changes = identity.differences(identity.as_stored(state["fingerprint"]), now, absent="none")
        if changes:
            lines = [f"{key}: was {before}, is now {after}" for key, before, after in changes]
            raise UsageError(
                "The state is of other data or options, so the run would lose or repeat examples. "
                f"Restore those, or start a new run.{indented_lines(lines)}"
            )
        self._step = int(state["step"])
        self._go_on_at(self._step)
        self._is_restored = True
        if self.epochs and not self._step % len(self):
            self._stop = self._step  # the run is finished

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return self.data.fingerprint

    def count(self, batch: Any) -> torch.Tensor:
        """Returns the step's number of real rows over all ranks, or of labels if rows have several.

        All ranks must call it, since it sums over PyTorch's process group. So do `mean` and
        `rescale`. The first call raises `UsageError` if the ranks' data differs.
        """
        return self._over_ranks(self._weights(batch).count)[0]

    def mean(self, losses: torch.Tensor, batch: Any) -> torch.Tensor:
        """Returns the loss to call `backward` on, from a loss for each row or each label.

        Its average over the ranks, which `DistributedDataParallel` takes, is the mean over the
        step's real rows or labels. `sample_weight` is applied, and further axes are averaged.
        """
        weights = self._weights(batch)
        return self._share(means.weighted_sum(losses, weights.values), weights.count)

    def rescale(self, loss: torch.Tensor, batch: Any) -> torch.Tensor:
        """Like `mean`, for a loss that is the mean over this rank's real labels already.

        A Hugging Face model's loss is. On a rank that has no real label, it may be NaN.
        """
        count = self._weights(batch).count.to(loss.device)
        return self._share(torch.where(count > 0, loss, 0) * count, count)

    def _weights(self, batch: Any) -> means.Weights:
        return means.weights_of(batch, self.data.source.padded)

    def _share(self, total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        count, ranks = self._over_ranks(count.to(total.device))
        return total * ranks / torch.where(count > 0, count, 1)

    def _over_ranks(self, count: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The sum, and the number of ranks."""
        if self.data.world.size == 1:
            return count, 1
        if not torch_distributed():
            raise UsageError(
                f"To count over {self.data.world.size} ranks, call "
                "torch.distributed.init_process_group() first."
            )
        group = TorchGroup()
        if not self._has_compared:
            group.check_same(self.data._shared_facts() | {"step": self._step}, RANKS_DIFFER)
            self._has_compared = True
        return group.total(count), group.world.size
