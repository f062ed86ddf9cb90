"""convert, train, evaluate and predict."""

import argparse
from typing import Any

import tfpipe
from tfpipe.cli.common import add_backend, command
from tfpipe.console import import_tensorflow, say, table
from tfpipe.training import signals


def add_commands(commands: Any) -> None:
    add = command(commands, "convert", convert).add_argument
    add("--images", required=True, metavar="DIR", help="searched with all its subfolders")
    add("--labels", required=True, metavar="FILE", help="NIH's table, or one of 0/1 columns")
    add("--out", required=True, metavar="DATA")
    add("--size", type=int, metavar="PIXELS", help="side of the stored images (default: 256)")
    add("--seed", type=int, metavar="N", help="of the split by patient (default: 0)")
    add("--train-list", metavar="FILE", help="image names, such as NIH's train_val_list.txt")
    add("--val-list", metavar="FILE", help="(default: an eighth of the training patients)")
    add("--test-list", metavar="FILE", help="image names, such as NIH's test_list.txt")
    add("--shards", type=int, metavar="N", help="training shards (default: about 128 MiB each)")
    add("--workers", type=int, metavar="N", help="threads (default: one for each core)")
    add("--skip-bad", action="store_true", help="leave missing and unreadable images out")
    add("--overwrite", action="store_true", help="replace another conversion in DATA")

    parser = command(commands, "train", train)
    add = parser.add_argument
    add("--data", required=True, help="the folder that convert wrote, or its URL in a bucket")
    add("--out", required=True, metavar="RUN", help="a run that is there is resumed")
    add("--epochs", type=int, metavar="N", help="counted from the run's start (default: 20)")
    batch = parser.add_mutually_exclusive_group().add_argument
    batch("--batch-size", type=int, metavar="PER_RANK", help="(default: 16)")
    batch("--global-batch-size", type=int, metavar="N", help="over all ranks")
    add("--accumulate", type=int, metavar="N", help="batches that make one update (default: 1)")
    add("--model", choices=("densenet121", "small"), help="(default: densenet121)")
    add("--weights", metavar="imagenet|none|FILE", help="(default: imagenet, for DenseNet)")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add(
        "--learning-rate",
        type=float,
        metavar="RATE",
        help="for a global batch of 32 (default: 1e-4, or 1e-3 from random weights)",
    )
    add("--class-weights", action="store_true", help="weigh positives as much as negatives")
    add("--mixed-precision", action="store_true", help="compute in float16")
    add("--xla", action=argparse.BooleanOptionalAction, help="(default: on a GPU)")
    add("--checkpoint-every", type=int, metavar="STEPS", help="beside one after each epoch")
    add("--run-length", type=int, metavar="N", help="read N neighbouring records at once")
    add("--stage", metavar="DIR", help="copy the shards to this node-local folder first")
    add("--profile", action="store_true", help="write a TensorBoard trace to RUN/profile")
    add_backend(parser)

    parser = command(commands, "evaluate", evaluate)
    add = parser.add_argument
    add("--run", required=True, help="the folder that train wrote")
    add("--data", required=True, help="the folder that convert wrote")
    add("--split", choices=("train", "val", "test"), help="(default: test)")
    add("--batch-size", type=int, metavar="PER_RANK", help="(default: 16)")
    add_backend(parser)

    parser = command(commands, "predict", predict)
    add = parser.add_argument
    add("--run", required=True, help="the folder that train wrote")
    add("--images", required=True, nargs="+", metavar="PATH", help="files and folders")
    add("--out", required=True, metavar="CSV")
    add("--cam", metavar="DIR", help="also draw class activation maps into this folder")
    add("--cam-class", metavar="NAME", help="(default: each image's likeliest class)")
    add("--batch-size", type=int, metavar="PER_RANK", help="(default: 16)")
    add_backend(parser)


def convert(**options: Any) -> None:
    """Turn X-rays and a label table into TFRecord shards, split by patient."""
    import_tensorflow()
    manifest = tfpipe.chexnet.convert(**options)
    rows = [
        (name, f"{part['count']:,}", f"{part['patients']:,}", len(part["shards"]))
        for name, part in manifest["splits"].items()
    ]
    say(table(["split", "images", "patients", "shards"], rows))
    say(f"Classes: {', '.join(manifest['classes'])}")


def train(**options: Any) -> None:
    """Train CheXNet, or resume it, and score the best model on the test set.

    SIGTERM or SIGUSR1 makes it save and exit with status 75.
    """
    with signals.catching():  # from now, since the import alone takes seconds
        import_tensorflow()
        tfpipe.chexnet.train(**options)


def evaluate(**options: Any) -> None:
    """Give a run's AUROC for each class, and plot its ROC curves."""
    import_tensorflow()
    tfpipe.chexnet.evaluate(**options)


def predict(**options: Any) -> None:
    """Write a run's probabilities for new X-rays to a CSV file."""
    import_tensorflow()
    scores = tfpipe.chexnet.predict(**options)
    say(f"Wrote {len(scores):,} rows to {options['out']}.")
