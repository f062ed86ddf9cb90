"""The commands for X-rays: phantoms, convert, train, evaluate and predict."""

import argparse
from typing import Any

import tfpipe
from tfpipe.cli.common import MODELS, add_backend, command
from tfpipe.console import import_tensorflow, say, table
from tfpipe.training import stop_signals

_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
_POLICIES = ("zeros", "ones", "ignore")
_MATCH = "classes that are the same under other names"
_OWN_MODEL = "as in training, if Keras alone can't load the model"
_FLIP = "average over each image and its mirror image"
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}  # which can undo a --config


def add_commands(commands: Any) -> None:
    _add_phantoms(command(commands, "phantoms", phantoms))
    _add_convert(command(commands, "convert", convert))
    _add_train(command(commands, "train", train))
    _add_evaluate(command(commands, "evaluate", evaluate))
    _add_predict(command(commands, "predict", predict))


def train_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    _add_train(parser)
    return parser


def _add_phantoms(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="gets images/ and labels.csv")
    add("--count", type=int, metavar="N", help="images, two for each patient (default: 600)")
    add("--size", type=int, metavar="PIXELS", help="side of the images (default: 128)")
    add("--seed", type=int, metavar="N", help="(default: 0)")


def _add_convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--images", required=True, metavar="DIR", help="searched with all its subfolders")
    add("--labels", required=True, metavar="FILE", help="a table of findings or 0/1 columns")
    add("--out", required=True, metavar="DATA")
    add("--size", type=int, metavar="PIXELS", help="side of the stored images (default: 256)")
    add("--seed", type=int, metavar="N", help="of the split by patient (default: 0)")
    add("--train-list", metavar="FILE", help="image names, such as NIH's train_val_list.txt")
    add("--val-list", metavar="FILE", help="(default: an eighth of the training patients)")
    add("--test-list", metavar="FILE", help="image names, such as NIH's test_list.txt")
    add("--shards", type=int, metavar="N", help="training shards (default: about 128 MiB each)")
    add("--workers", type=int, metavar="N", help="threads (default: one for each core)")
    add("--skip-bad", action="store_true", help="leave missing, bad and unlabelled images out")
    add("--overwrite", action="store_true", help="replace another conversion in DATA")
    add("--grey", action="store_true", help="convert a set that is mostly in colour all the same")

    known = "NIH, CheXpert, MIMIC-CXR, RSNA, VinDr-CXR and PadChest are known by their titles."
    add = parser.add_argument_group("the label table", known).add_argument
    add("--join", **_LIST, metavar="FILE", help="more tables about the same images")
    add("--join-on", **_LIST, metavar="COLUMN[=THEIRS]", help="(default: the ids in common)")
    add("--where", **_LIST, metavar="CONDITION", help="keep rows: View=AP,PA or 'Age>=18'")
    add("--classes", **_LIST, metavar="[NAME=]COLUMN", help="columns or findings, in order")
    add("--image-column", metavar="COLUMN")
    add("--patient-column", metavar="COLUMN")
    add("--patient-pattern", metavar="REGEX", help="finds the patient in an image's name")
    add("--no-patients", action="store_true", help="each image is of another patient")
    add("--split-column", metavar="COLUMN", help="holds train, val or test")
    add("--findings-column", metavar="COLUMN", help="names a finding, or a list of them")
    add("--merge-rows", action="store_true", help="an image has a row for each finding or box")
    add("--reader-column", metavar="COLUMN", help="says who saw each row's finding")
    add("--min-readers", type=int, metavar="N", help="who must have seen a finding (default: 1)")
    add("--uncertain", choices=_POLICIES, help="what -1 means")
    add("--blank", choices=_POLICIES, help="an empty flag (default for CheXpert, MIMIC: zeros)")
    add("--unlabelled", choices=("skip", "zeros", "ignore"), help="an image without labels")


def _add_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE.toml", help="any of these options; flags override it")
    add("--data", required=True, **_LIST, help="folders that convert wrote, or their URLs")
    add("--out", required=True, metavar="RUN", help="a run that is there is resumed")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    _add_training_images(parser.add_argument_group("the images"))
    _add_model(parser.add_argument_group("the model"))
    _add_recipe(parser.add_argument_group("the recipe"))

    group = parser.add_argument_group("the job")
    add = group.add_argument
    add("--xla", **_SWITCH, help="(default: on a GPU)")
    add("--checkpoint-every", type=int, metavar="STEPS", help="beside one after each epoch")
    add("--resume-from", type=int, metavar="STEP", help="go back to that checkpoint")
    add("--run-length", type=int, metavar="N", help="read N neighbouring records at once")
    add("--stage", metavar="DIR", help="copy the shards to this node-local folder meanwhile")
    add("--tensorboard", **_SWITCH, help="log each epoch's figures to RUN/tensorboard")
    add("--profile", **_SWITCH, help="write a TensorBoard trace to RUN/profile")
    add_backend(group)


def _add_training_images(group: Any) -> None:
    add = group.add_argument
    add("--mix-weights", type=float, **_LIST, metavar="N", help="each folder's share of a batch")
    add("--match", **_LIST, metavar="A=B", help=_MATCH)
    add("--fold", metavar="K/N", help="validate on the Kth of N folds of the patients")
    add(
        "--augment",
        **_LIST,
        metavar="NAME[=AMOUNT]",
        help="flip, crop, rotation, brightness, contrast, all of those, randaugment, or none "
        "(default: flip)",
    )
    add("--balanced", **_SWITCH, help="draw each class's images equally often")
    add("--without", **_LIST, metavar="NAME", help="images or patients to leave out from now on")


def _add_model(group: Any) -> None:
    add = group.add_argument
    add("--model", metavar="NAME|FILE.py:FUNCTION", help=MODELS)
    add("--weights", metavar="imagenet|none|NAME|FILE", help="NAME is a Hugging Face model")
    add("--resolution", type=int, metavar="PIXELS", help="(default: the data's above 256, or 224)")
    add("--sync-batchnorm", **_SWITCH, help="normalise over the rows of all ranks")
    precision = group.add_mutually_exclusive_group().add_argument
    precision("--precision", choices=("float32", "float16", "bfloat16"), help="(default: float32)")
    precision("--mixed-precision", action="store_true", help="short for --precision float16")


def _add_recipe(group: Any) -> None:
    add = group.add_argument
    add("--epochs", type=int, metavar="N", help="counted from the run's start (default: 20)")
    batch = group.add_mutually_exclusive_group().add_argument
    batch("--batch-size", type=int, metavar="PER_RANK", help="(default: 16)")
    batch("--global-batch-size", type=int, metavar="N", help="over all ranks")
    add("--accumulate", type=int, metavar="N", help="batches that make one update (default: 1)")
    add("--optimizer", choices=("adam", "adamw", "sgd"), help="(default: adam)")
    add(
        "--learning-rate",
        type=float,
        metavar="RATE",
        help="for a global batch of 32 (default: 1e-4, or 1e-3 from random weights; sgd: 10x)",
    )
    add("--weight-decay", type=float, metavar="N", help="(default: 0.01 for adamw, else 0)")
    add("--schedule", choices=("plateau", "cosine"), help="(default: plateau)")
    add("--warmup", type=float, metavar="EPOCHS", help="(default: 1, or 500 steps if fewer)")
    add(
        "--ema",
        type=float,
        nargs="?",
        const=True,
        metavar="DECAY",
        help="validate and save a moving average of the weights (alone: 0.999)",
    )
    add("--label-smoothing", type=float, metavar="SHARE", help="(default: 0)")
    add("--class-weights", **_SWITCH, help="weigh positives as much as negatives")
    add("--best", choices=("loss", "auroc"), help="chooses the model (default: loss)")
    add("--patience", type=int, metavar="EPOCHS", help="stop after so many without a better one")


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run", required=True, **_LIST, help="the folder that train wrote; several are averaged")
    add("--data", required=True, **_LIST, help="folders that convert wrote")
    add("--split", choices=("train", "val", "test", "all"), help="(default: test)")
    add("--out", metavar="DIR", help="(default: in RUN)")
    add("--match", **_LIST, metavar="A=B", help=_MATCH)
    add("--by", **_LIST, metavar="COLUMN[:CUTS]", help="subgroups, such as Sex or Age:40,60")
    add("--bootstrap", type=int, metavar="N", help="draws of patients (default: 1000)")
    add("--seed", type=int, metavar="N", help="of those draws (default: 0)")
    add("--threshold", choices=("youden", "f1"), help="best on validation (default: youden)")
    add("--val-data", **_LIST, metavar="DATA", help="choose thresholds on its val split")
    add("--flip", action="store_true", help=_FLIP)
    add("--model", metavar="FILE.py:FUNCTION", help=_OWN_MODEL)
    add("--batch-size", type=int, metavar="PER_RANK", help="(default: 16)")
    add_backend(parser)


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run", required=True, help="the folder that train wrote")
    add("--images", required=True, **_LIST, metavar="PATH", help="files and folders")
    add("--out", required=True, metavar="CSV")
    add("--overwrite", action="store_true", help="replace a file that holds no earlier scores")
    add("--cam", metavar="DIR", help="also draw class activation maps into this folder")
    add("--cam-class", metavar="NAME", help="(default: each image's likeliest class)")
    add("--flip", action="store_true", help=_FLIP)
    add("--model", metavar="FILE.py:FUNCTION", help=_OWN_MODEL)
    add("--batch-size", type=int, metavar="PER_RANK", help="(default: 16)")
    add_backend(parser)


def phantoms(out: str, **options: int) -> None:
    """Draw synthetic X-rays and their label table, to try the other commands on."""
    from tfpipe.chexnet.phantoms import draw

    images, labels = draw(out, **options)
    say(f"The images are in {images}, and their labels in {labels}.")
    say("They are synthetic, with planted findings: results on them say nothing about patients.")


def convert(**options: Any) -> None:
    """Turn X-rays and a label table into TFRecord shards, split by patient."""
    manifest = tfpipe.chexnet.convert(**options)
    rows = [
        (name, f"{part['count']:,}", f"{part['patients']:,}", len(part["shards"]))
        for name, part in manifest["splits"].items()
    ]
    say("\n" + table(["split", "images", "patients", "shards"], rows))


def train(config: str | None = None, **options: Any) -> None:
    """Train CheXNet, or resume it, and score the best model on the test set.

    SIGTERM or SIGUSR1 makes it save and exit with status 75.
    """
    del config  # its options are among the others already
    with stop_signals.catching_stop_signals():  # from now, since the import alone takes seconds
        import_tensorflow()
        tfpipe.chexnet.train(**options)


def evaluate(**options: Any) -> None:
    """Give a run's AUROCs with their intervals, its scores and a report."""
    import_tensorflow()
    tfpipe.chexnet.evaluate(**options)


def predict(**options: Any) -> None:
    """Write a run's probabilities for new X-rays to a CSV file."""
    import_tensorflow()
    scores = tfpipe.chexnet.predict(**options)
    say(f"Wrote {len(scores):,} rows to {options['out']}.")
