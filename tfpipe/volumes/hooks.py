"""A user's `hook`, which changes a patient's scans each time that they are loaded."""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType

import numpy as np

from tfpipe import seeding
from tfpipe.blocks import Arrays
from tfpipe.errors import DataError
from tfpipe.seeding import reach
from tfpipe.seeding.held import held_by
from tfpipe.volumes.patients import Patient
from tfpipe.volumes.slices import Plane

Hook = Callable[[Arrays], Mapping[str, np.ndarray]]


class Hooked:
    """Runs a hook on stacks of slices along `axis`.

    Attributes:
        draws: Whether it uses random numbers. All threads share the generators, so such a hook
            runs only while the user's loop waits for a batch.
    """

    def __init__(self, hook: Hook, axis: int) -> None:
        self.hook, self.axis, self.held = hook, axis, held_by(hook)
        names = reach.names_in(hook) if isinstance(hook, FunctionType) else []
        self.draws = bool(self.held.found) or any(name.startswith("rand") for name in names)

    def first(self, patient: Patient, stacks: Arrays) -> Arrays:
        """The result for one patient, which shows the fields and whether the hook draws."""
        with self.held.borrowed(0):
            before = seeding.state()
            result = _checked(self.hook, patient, stacks, self.axis, None)
            self.draws |= seeding.drawn_since(before)
        return result

    def start(
        self, patient: Patient, stacks: Arrays, planes: dict[str, Plane], wanted: Arrays, bits: int
    ) -> Callable[[], Arrays]:
        """Called on a loading thread. Returns a function that gives the `wanted` slices."""
        run = partial(_checked, self.hook, patient, stacks, self.axis, planes)

        def slices() -> Arrays:
            whole = run()
            return {key: whole[key][numbers] for key, numbers in wanted.items()}

        def seeded() -> Arrays:
            with self.held.borrowed(bits):
                return slices()

        return seeded if self.draws else partial(dict, slices())


def _checked(
    hook: Hook, patient: Patient, stacks: Arrays, axis: int, planes: dict[str, Plane] | None
) -> Arrays:
    """Runs the hook on a patient, and checks its result against `planes`, if they are known."""
    volumes = {key: np.moveaxis(stack, 0, axis) for key, stack in stacks.items()}
    volumes = {k: v if v.dtype.kind == "f" else v.astype(np.int32) for k, v in volumes.items()}
    try:
        result = hook(volumes)
    except Exception as error:
        raise DataError(f"The hook failed on patient {patient.name}: {error!r}") from error
    if not isinstance(result, Mapping) or (planes and result.keys() != planes.keys()):
        raise DataError(
            f"The hook must return a dict with the same keys for patient {patient.name}."
        )
    stacks = {}
    for key, volume in result.items():
        volume = np.asarray(volume)
        volume = volume.astype(np.float32 if volume.dtype.kind == "f" else np.int32, copy=False)
        volume = volume[..., None] if volume.ndim == 3 else volume
        like = planes[key] if planes else Plane(volume.shape[-1], volume.dtype, 0, 0)
        if (volume.shape, volume.dtype) != ((*patient.grid.shape, like.channels), like.dtype):
            raise DataError(
                f"The hook gave patient {patient.name} a {key!r} of {volume.dtype} {volume.shape}. "
                f"It must be {like.dtype} {(*patient.grid.shape, like.channels)}."
            )
        stacks[key] = np.moveaxis(volume, axis, 0)
    return stacks
