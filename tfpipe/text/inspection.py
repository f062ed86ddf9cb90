"""`tfpipe inspect` for texts: their lengths, and the widths that they are padded to."""

import numpy as np

from tfpipe import plots
from tfpipe.storage import PathLike
from tfpipe.text.pipeline import TextPipeline


def describe(data: TextPipeline, plot: PathLike) -> str:
    """Draws a histogram of the lengths in the file `plot`, and returns a summary."""
    lengths, widths = data.lengths, sorted({width for _, width in data.shapes})
    with plots.figure(plot, 9, 4.5) as figure:
        axes = figure.add_subplot(xlabel="Tokens", ylabel="Texts", yscale="log")
        step = -(-(widths[-1] + 1) // 200)
        axes.hist(lengths, np.arange(0, widths[-1] + step + 1, step) - 0.5)
        for width in widths:
            axes.axvline(width + 0.5, color="tab:red", linewidth=0.8)
        axes.set_title(f"{len(widths)} widths, {data.padding_share:.1%} padding")
    unknown = "" if (share := data.unknown_share) is None else f"; {share:.2%} unknown tokens"
    return (
        f"{data.num_examples:,} texts of {lengths.min():,} to {lengths.max():,} tokens, median "
        f"{np.median(lengths):g}; {data.truncated:,} truncated; "
        f"{len(data.classes or ())} classes{unknown}.\n"
        f"In batches of {data.global_batch_size}: {data.padding_share:.1%} padding, at the widths "
        f"{', '.join(map(str, widths))}.\nDrew the lengths and the widths in {plot}."
    )
