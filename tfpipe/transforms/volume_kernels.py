"""The inner loops that resample volumes, compiled as those of `kernels` are.

A box of voxels is given as flat memory, so that it needs no copy: `first` is the place of its first
voxel there, and `strides` has the step along each axis and between channels. The result is made one
plane at a time, as `(planes, voxels of a plane, channels)`.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy import float32, int32, uint32

from tfpipe.transforms.kernels import TIES, address_in, compiled, inlined

_PLANES_AHEAD = 3


@compiled
def _positions(out: Any, matrix: Any, plane: int, shifts: Any, sides: Any, reflects: bool) -> None:
    """Where the centres of a plane's voxels lie in the box, as `(axes, rows, columns)`."""
    for axis in range(3):
        per_plane, per_row, per_column, offset = matrix[axis]
        step = float32(per_column)
        for row in range(out.shape[1]):
            start = float32(per_plane * (plane + 0.5) + per_row * (row + 0.5) + step / 2 + offset)
            for n in range(out.shape[2]):
                out[axis, row, n] = start + step * float32(int32(n))
        along = out[axis].ravel()
        if shifts.shape[1]:
            of_plane = shifts[axis, plane]
            for n in range(len(along)):
                along[n] += of_plane[n]
        if reflects:
            period = float32(2 * sides[axis])
            for n in range(len(along)):
                along[n] = abs(along[n] - period * np.floor(along[n] / period + float32(0.5)))


@compiled
def _mark_beyond(is_beyond: Any, positions: Any, sides: Any) -> None:
    is_beyond[:] = False
    for axis in range(3):
        along = positions[axis].ravel()
        end = float32(sides[axis]) - TIES
        for n in range(len(along)):
            is_beyond[n] |= (along[n] < -TIES) | (along[n] >= end)


@compiled
def _fill(out: Any, is_beyond: Any, fill: Any) -> None:
    for n in range(len(out)):
        out[n] = fill if is_beyond[n] else out[n]


@compiled
def _corners(places: Any, positions: Any, first: int, strides: Any, sides: Any) -> None:
    """Finds the first of each position's eight voxels. Positions become distances from it.

    The outermost voxels reach to the box's faces.
    """
    places[:] = first
    for axis in range(3):
        along = positions[axis].ravel()
        last = float32(sides[axis] - 1)
        last_corner = max(last - float32(1), float32(0))
        stride = int32(strides[axis])
        for n in range(len(along)):
            position = min(max(along[n] - float32(0.5), float32(0)), last)
            corner = int32(min(position, last_corner))
            along[n] = position - float32(corner)
            places[n] += corner * stride


@compiled
def _fetch(pairs: Any, memory: Any, places: Any, strides: Any, channel: int, ahead: int) -> None:
    """The eight voxels around each position, as four pairs along the last axis.

    They are blended in a loop of their own, which is then vectorised. `ahead` leads to the voxels
    that a later plane needs: without asking for them now, half of the time is spent waiting.
    """
    x, y, z, between_channels = strides
    line = pairs.shape[1]
    for n in range(len(places)):
        first = places[n] + channel * between_channels
        _prefetch(memory, first + ahead)
        for pair in range(4):
            at = first + pair // 2 * x + pair % 2 * y
            if z == 1:
                _copy_pair(pairs, pair * line + 2 * n, memory, at)
            else:
                pairs[pair, 2 * n] = memory[uint32(at)]
                pairs[pair, 2 * n + 1] = memory[uint32(at + z)]


@inlined
def _copy_pair(_: Any, out: Any, to: Any, memory: Any, start: Any) -> Any:
    """Copies two floats in one move."""

    def generate(*call: Any) -> None:
        builder = call[1]
        word = ir.IntType(64).as_pointer()
        pair = builder.load(builder.bitcast(address_in(call, 2), word), align=4)
        builder.store(pair, builder.bitcast(address_in(call, 0), word), align=4)

    return numba.void(out, to, memory, start), generate


@inlined
def _prefetch(_: Any, memory: Any, place: Any) -> Any:
    """Asks the processor to load it soon. A place beyond the array is harmless."""

    def generate(*call: Any) -> None:
        builder = call[1]
        number = ir.IntType(32)
        address = builder.bitcast(address_in(call, 0), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [address, number(0), number(2), number(1)])  # data, to read, in L2

    return numba.void(memory, place), generate


@compiled
def _blend(out: Any, pairs: Any, distances: Any) -> None:
    xs = distances[0].ravel()
    ys = distances[1].ravel()
    zs = distances[2].ravel()
    for n in range(len(out)):
        a = _between(pairs[0, 2 * n], pairs[0, 2 * n + 1], zs[n])
        b = _between(pairs[1, 2 * n], pairs[1, 2 * n + 1], zs[n])
        c = _between(pairs[2, 2 * n], pairs[2, 2 * n + 1], zs[n])
        d = _between(pairs[3, 2 * n], pairs[3, 2 * n + 1], zs[n])
        out[n] = _between(_between(a, b, ys[n]), _between(c, d, ys[n]), xs[n])


@compiled
def _between(first: Any, second: Any, share: Any) -> Any:
    return first + share * (second - first)


@compiled
def _store(out: Any, values: Any, channel: int) -> None:
    if out.shape[1] == 1:  # a loop of its own, which is vectorised
        flat = out.ravel()
        for n in range(len(values)):
            flat[n] = values[n]
    else:
        for n in range(len(values)):
            out[n, channel] = values[n]


@compiled
def linear(
    out: Any,
    rows: int,
    memory: Any,
    first: int,
    strides: Any,
    sides: Any,
    matrix: Any,
    shifts: Any,
    fill: Any,
    fills: bool,
    reflects: bool,
) -> None:
    """Interpolates float32. An axis with one voxel must have the stride 0.

    Args:
        rows: Of a plane of the result.
        shifts: For each axis, what is added to the position of each of the result's voxels. They
            may have no planes.
        fills, reflects: What is done beyond the box. With neither, its edge repeats.
    """
    count = out.shape[1]
    positions = np.empty((3, rows, count // rows), float32)
    places = np.empty(count, int32)
    is_beyond = np.empty(count, np.bool_)
    pairs = np.empty((4, 2 * count + 16), float32)  # spaced, so that they share no cache set
    values = np.empty(count, float32)
    ahead = 0
    for axis in range(3):
        ahead += round(_PLANES_AHEAD * matrix[axis, 0]) * strides[axis]
    for plane in range(len(out)):
        _positions(positions, matrix, plane, shifts, sides, reflects)
        if fills:
            _mark_beyond(is_beyond, positions, sides)
        _corners(places, positions, first, strides, sides)
        for channel in range(out.shape[2]):
            _fetch(pairs, memory, places, strides, channel, ahead)
            _blend(values, pairs, positions)
            if fills:
                _fill(values, is_beyond, fill)
            _store(out[plane], values, channel)


@compiled
def _nearest_voxels(places: Any, positions: Any, first: int, strides: Any, sides: Any) -> None:
    places[:] = first
    for axis in range(3):
        along = positions[axis].ravel()
        last = float32(sides[axis] - 1)
        stride = int32(strides[axis])
        for n in range(len(along)):
            places[n] += int32(min(max(along[n] + TIES, float32(0)), last)) * stride


@compiled
def nearest(
    out: Any,
    rows: int,
    memory: Any,
    first: int,
    strides: Any,
    sides: Any,
    matrix: Any,
    shifts: Any,
    fill: Any,
    fills: bool,
    reflects: bool,
) -> None:
    """Like `linear`, by nearest neighbour and for any type."""
    count = out.shape[1]
    positions = np.empty((3, rows, count // rows), float32)
    places = np.empty(count, int32)
    is_beyond = np.empty(count, np.bool_)
    values = np.empty(count, out.dtype)
    for plane in range(len(out)):
        _positions(positions, matrix, plane, shifts, sides, reflects)
        if fills:
            _mark_beyond(is_beyond, positions, sides)
        _nearest_voxels(places, positions, first, strides, sides)
        for channel in range(out.shape[2]):
            for n in range(count):
                values[n] = memory[uint32(places[n] + channel * strides[3])]
            if fills:
                _fill(values, is_beyond, fill)
            _store(out[plane], values, channel)
