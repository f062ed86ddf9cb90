"""The resamplers' inner loops. Numba compiles each on first use, and they run without the GIL.

Pictures are contiguous, as (height, width, channels). `channels` is a tuple with an entry for each,
since Numba makes a tuple's length a constant. Matrices are those of `resampling`.

Each inner loop does one thing to whole rows, so that it is vectorised. Without `fastmath`, every
processor gives the same values. Nothing is cached on disk, where unlike nodes would race.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, int32, uint32

TIES = float32(2**-9)  # added to positions, so that one between two pixels takes the second

compiled = numba.njit(nogil=True, error_model="numpy")


@compiled
def _positions(out: Any, line: Any, row: int, shifts: Any, side: int, reflects: bool) -> None:
    """Where the centres of a result's row lie along one axis. `line` is that axis of the matrix."""
    step = float32(line[1])
    start = float32(line[0] * (row + 0.5) + line[1] / 2 + line[2])
    for n in range(len(out)):
        out[n] = start + step * float32(int32(n))
    if len(shifts):
        of_row = shifts[row]
        for n in range(len(out)):
            out[n] += of_row[n]
    if reflects:
        period = float32(2 * side)
        for n in range(len(out)):
            out[n] = abs(out[n] - period * np.floor(out[n] / period + float32(0.5)))


@compiled
def _corners(numbers: Any, ys: Any, xs: Any, height: int, width: int) -> None:
    """Finds the upper left of each position's four pixels, in a box that has a frame around it.

    The positions are replaced by their distances from that pixel.
    """
    lowest = float32(height + 1)
    rightmost = float32(width + 1)
    stride = int32(width + 3)
    for n in range(len(numbers)):
        y = min(max(ys[n] + float32(0.5), float32(0)), lowest)
        x = min(max(xs[n] + float32(0.5), float32(0)), rightmost)
        ys[n] = y - float32(int32(y))
        xs[n] = x - float32(int32(x))
        numbers[n] = int32(y) * stride + int32(x)


@compiled
def _frame(planes: Any, picture: Any, box: Any, repeats: bool, fill: float, channels: Any) -> None:
    """Copies each channel of the box to a flat plane, with one pixel before it and two behind.

    Those repeat the edge, or else hold `fill`.
    """
    top, left, height, width = box
    stride = width + 3
    flat = picture.reshape(len(picture), -1)
    for channel in range(len(channels)):
        plane = planes[channel]
        for row in range(height + 3):
            target = plane[row * stride :]
            inner = target[1:]
            source = flat[top + min(max(row - 1, 0), height - 1)]
            source = source[left * len(channels) + channel :]
            for n in range(width):
                inner[n] = source[n * len(channels)]
            if repeats:
                target[0] = inner[0]
                inner[width] = inner[width + 1] = inner[width - 1]
            elif 0 < row <= height:
                target[0] = inner[width] = inner[width + 1] = fill
            else:
                for n in range(stride):
                    target[n] = fill


@compiled
def _blend(a: Any, b: Any, c: Any, d: Any, down: Any, across: Any) -> Any:
    upper = a + across * (b - a)
    lower = c + across * (d - c)
    return upper + down * (lower - upper)


@compiled
def _interleave(out: Any, lines: Any, channels: Any) -> None:
    for n in range(lines.shape[1]):
        for channel in range(len(channels)):
            out[n * len(channels) + channel] = lines[channel, n]


@compiled
def sample_bytes(
    outs: Any,
    pictures: Any,
    rows: Any,
    boxes: Any,
    matrices: Any,
    shifts: Any,
    repeats: Any,
    fill: float,
    reflects: bool,
    channels: Any,
) -> None:
    """Like `sample_floats`, for uint8. Four neighbours fit into a word, so one load gets them."""
    ys = np.empty(outs.shape[2], float32)
    xs = np.empty_like(ys)
    numbers = np.empty(len(ys), uint32)
    fetched = np.empty_like(numbers)
    lines = np.empty((len(channels), len(ys)), np.uint8)
    for example in rows:
        _, _, height, width = boxes[example]
        matrix = matrices[example]
        out = outs[example].reshape(outs.shape[1], -1)
        stride = width + 3
        planes = np.empty((len(channels), (height + 3) * stride), np.uint8)
        _frame(planes, pictures[example], boxes[example], repeats[example], fill, channels)
        words = np.empty((len(channels), (height + 2) * stride - 1), uint32)
        for channel in range(len(channels)):
            _pack(words[channel], planes[channel], stride)
        for row in range(outs.shape[1]):
            _positions(ys, matrix[0], row, shifts[0], height, reflects)
            _positions(xs, matrix[1], row, shifts[1], width, reflects)
            _corners(numbers, ys, xs, height, width)
            for channel in range(len(channels)):
                of_channel = words[channel]
                for n in range(len(numbers)):
                    fetched[n] = of_channel[numbers[n]]
                _blend_words(lines[channel], fetched, ys, xs)
            _interleave(out[row], lines, channels)


@compiled
def _pack(words: Any, plane: Any, stride: int) -> None:
    """Each word gets a pixel, the next one, and the two below them."""
    right = plane[1:]
    below = plane[stride:]
    diagonal = plane[stride + 1 :]
    for n in range(len(words)):
        words[n] = plane[n] | right[n] << 8 | below[n] << 16 | diagonal[n] << 24


@compiled
def _blend_words(out: Any, words: Any, downs: Any, acrosses: Any) -> None:
    for n in range(len(out)):
        a = float32(int32(words[n] & 255))
        b = float32(int32(words[n] >> 8 & 255))
        c = float32(int32(words[n] >> 16 & 255))
        d = float32(int32(words[n] >> 24))
        out[n] = int32(_blend(a, b, c, d, downs[n], acrosses[n]) + float32(0.5))


@compiled
def sample_floats(
    outs: Any,
    pictures: Any,
    rows: Any,
    boxes: Any,
    matrices: Any,
    shifts: Any,
    repeats: Any,
    fill: float,
    reflects: bool,
    channels: Any,
) -> None:
    """Interpolates the `rows` of a stack of pictures linearly. `outs` may be that stack.

    Args:
        shifts: For each axis, what is added to the position of each of the result's pixels. They
            may have no rows.
        repeats: Whether the edge of each example's box is repeated. Otherwise `fill` lies beyond.
    """
    ys = np.empty(outs.shape[2], float32)
    xs = np.empty_like(ys)
    numbers = np.empty(len(ys), uint32)
    lines = np.empty((len(channels), len(ys)), float32)
    for example in rows:
        _, _, height, width = boxes[example]
        matrix = matrices[example]
        out = outs[example].reshape(outs.shape[1], -1)
        stride = width + 3
        planes = np.empty((len(channels), (height + 3) * stride), float32)
        _frame(planes, pictures[example], boxes[example], repeats[example], fill, channels)
        for row in range(outs.shape[1]):
            _positions(ys, matrix[0], row, shifts[0], height, reflects)
            _positions(xs, matrix[1], row, shifts[1], width, reflects)
            _corners(numbers, ys, xs, height, width)
            for channel in range(len(channels)):
                _blend_plane(lines[channel], planes[channel], stride, numbers, ys, xs)
            _interleave(out[row], lines, channels)


@compiled
def _blend_plane(
    out: Any, plane: Any, stride: int, numbers: Any, downs: Any, acrosses: Any
) -> None:
    right = plane[1:]
    below = plane[stride:]
    diagonal = plane[stride + 1 :]
    for n in range(len(out)):
        at = numbers[n]
        out[n] = _blend(plane[at], right[at], below[at], diagonal[at], downs[n], acrosses[n])


@compiled
def nearest(out: Any, matrix: Any, shifts: Any, height: int, width: int, edge: int) -> None:
    """Gives each pixel of `out` the number of the box's nearest pixel, row by row.

    Beyond the box, it gives `edge`. If that is -1, the box is reflected there.
    """
    ys = np.empty(out.shape[1], float32)
    xs = np.empty_like(ys)
    for row in range(len(out)):
        _positions(ys, matrix[0], row, shifts[0], height, edge < 0)
        _positions(xs, matrix[1], row, shifts[1], width, edge < 0)
        numbers = out[row]
        for n in range(len(numbers)):
            y = min(max(ys[n] + TIES, float32(0)), float32(height - 1))
            x = min(max(xs[n] + TIES, float32(0)), float32(width - 1))
            numbers[n] = int32(y) * width + int32(x)
        if edge >= 0:
            for n in range(len(numbers)):
                is_inside = (-TIES <= ys[n] < height - TIES) & (-TIES <= xs[n] < width - TIES)
                numbers[n] = numbers[n] if is_inside else edge


@compiled
def _triangles(count: int, pitch: float, offset: float, reach: float, side: int) -> Any:
    """Along one axis: the first pixel that each of the result's takes in, and all their weights."""
    taps = min(int(np.ceil(2 * reach)), side)
    firsts = np.empty(count, np.int64)
    weights = np.zeros((count, taps + taps % 2), float32)  # they are taken in pairs
    for n in range(count):
        centre = offset + pitch * (n + 0.5)
        first = min(max(int(np.floor(centre - reach + 0.5)), 0), side - taps)
        firsts[n] = first
        total = 0.0
        for tap in range(taps):
            weights[n, tap] = max(reach - abs(first + tap + 0.5 - centre), 0)
            total += weights[n, tap]
        for tap in range(taps):
            weights[n, tap] /= total
    return firsts, weights


@compiled
def resize(out: Any, lines: Any, matrix: Any, reach: Any, rounding: float, channels: Any) -> None:
    """Filters with a triangle along each axis, as Pillow does. `matrix` must not rotate.

    Args:
        lines: The picture's rows, flat. They may be parts of a wider one's.
        reach: Half of the triangle's base, for each axis.
        rounding: What is added to each value before it is stored.
    """
    height, length = lines.shape
    width = length // len(channels)
    tops, downs = _triangles(out.shape[0], matrix[0, 0], matrix[0, 2], reach[0], height)
    lefts, acrosses = _triangles(out.shape[1], matrix[1, 1], matrix[1, 2], reach[1], width)
    # An unused tap and the fourth lane of a pixel reach past the end.
    wide = np.zeros(length + len(channels) + 1, float32)
    narrow = np.zeros(out.shape[1] * len(channels) + 1, float32)
    targets = out.reshape(len(out), -1)
    for row in range(len(out)):
        for tap in range(0, downs.shape[1], 2):
            upper = lines[tops[row] + tap]
            lower = lines[min(tops[row] + tap + 1, height - 1)]
            _add_lines(wide, tap > 0, upper, downs[row, tap], lower, downs[row, tap + 1])
        if len(channels) == 3:
            _narrow_colours(narrow, wide, lefts, acrosses)
        else:
            _narrow_greys(narrow, wide, lefts, acrosses)
        target = targets[row]
        for n in range(len(target)):
            target[n] = narrow[n] + float32(rounding)


@compiled
def _add_lines(out: Any, adds: bool, upper: Any, above: Any, lower: Any, below: Any) -> None:
    for n in range(len(upper)):
        earlier = out[n] if adds else float32(0)
        out[n] = earlier + above * float32(upper[n]) + below * float32(lower[n])


@compiled
def _narrow_greys(out: Any, line: Any, firsts: Any, weights: Any) -> None:
    for n in range(len(firsts)):
        total = float32(0)
        for tap in range(weights.shape[1]):
            total += weights[n, tap] * line[np.uint64(firsts[n] + tap)]  # unsigned is quicker
        out[n] = total


@compiled
def _narrow_colours(out: Any, line: Any, firsts: Any, weights: Any) -> None:
    taps = weights.shape[1]
    flat = weights.ravel()
    if taps == 4:  # the usual case, which a constant unrolls
        for n in range(len(firsts)):
            _weigh_pixels(out, 3 * n, line, 3 * firsts[n], flat, n * 4, 2)
    else:
        for n in range(len(firsts)):
            _weigh_pixels(out, 3 * n, line, 3 * firsts[n], flat, n * taps, taps // 2)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Callers leave out the first argument, which Numba's own types don't say."""
    return intrinsic(function)


def address_in(call: Any, argument: int) -> Any:
    """For an inlined `call`: in the array that is that argument, at the place that follows it."""
    context, builder, signature, values = call
    array = context.make_array(signature.args[argument])(context, builder, values[argument])
    return builder.gep(array.data, [values[argument + 1]])


@inlined
def _weigh_pixels(
    _: Any, out: Any, to: Any, line: Any, start: Any, weights: Any, first: Any, pairs: Any
) -> Any:
    """Sums `pairs` of RGB pixels from `line[start]` on, each times its weight, into `out[to]`.

    A pixel is one vector of four floats, which is twice as fast as what Numba makes of a loop.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), 4)
        integer = values[1].type

        def address(argument: int, offset: Any) -> Any:
            first = address_in((context, builder, signature, values), argument)
            return builder.gep(first, [offset])

        def product(tap: Any) -> Any:
            at = builder.bitcast(address(2, builder.mul(tap, integer(3))), vector.as_pointer())
            weight = builder.insert_element(vector(None), builder.load(address(4, tap)), integer(0))
            spread = builder.shuffle_vector(weight, weight, ir.VectorType(ir.IntType(32), 4)(None))
            return builder.fmul(builder.load(at, align=4), spread)

        def pair(number: Any) -> Any:
            tap = builder.mul(number, integer(2))
            return builder.fadd(product(tap), product(builder.add(tap, integer(1))))

        total = cgutils.alloca_once_value(builder, pair(integer(0)))
        with cgutils.for_range(builder, values[6], start=integer(1)) as loop:
            builder.store(builder.fadd(builder.load(total), pair(loop.index)), total)
        target = builder.bitcast(address(0, integer(0)), vector.as_pointer())
        builder.store(builder.load(total), target, align=4)

    return numba.void(out, to, line, start, weights, first, pairs), generate
