"""Speed against the number of ranks, from the runs of a sweep."""

from collections.abc import Sequence

from tfpipe import plots
from tfpipe.chexnet import run_folder
from tfpipe.console import table
from tfpipe.storage import PathLike


def compare(runs: Sequence[PathLike], plot: PathLike) -> str:
    """Draws the plot, and returns a table of each run's speed in its last epoch.

    Efficiency is the speed per rank, relative to the run with the fewest ranks.
    """
    last = sorted((run_folder.history(run)[-1] for run in runs), key=lambda epoch: epoch["ranks"])
    ranks = [int(epoch["ranks"]) for epoch in last]
    speeds = [epoch["examples_per_second"] for epoch in last]
    ideal = [speeds[0] * count / ranks[0] for count in ranks]
    efficiency = [speed / best for speed, best in zip(speeds, ideal, strict=True)]
    plots.check_output(plot, "--out")
    with plots.figure(plot, 9, 4) as figure:
        left, right = figure.subplots(1, 2, subplot_kw={"xlabel": "Ranks", "xticks": ranks})
        left.plot(ranks, speeds, "o-", label="measured")
        left.plot(ranks, ideal, ":", color="grey", label="ideal")
        left.set(ylabel="Images/s", ylim=0)
        left.legend()
        right.plot(ranks, efficiency, "o-")
        right.set(ylabel="Efficiency", ylim=0)
    rows = [
        (count, f"{speed:,.1f}", f"{share:.0%}", f"{epoch['input_wait']:.0%}")
        for count, speed, share, epoch in zip(ranks, speeds, efficiency, last, strict=True)
    ]
    return table(["ranks", "images/s", "efficiency", "waiting for input"], rows)
