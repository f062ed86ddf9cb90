"""An evaluation's figures and a run's recipe, as tables of text."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfpipe.chexnet.metrics import Figures


class FigureTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


_RATES = {
    "average_precision": "average precision",
    "threshold": "threshold",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "f1": "F1",
}


def figure_tables(split: str, figures: Figures) -> Iterator[FigureTable]:
    if "runs" in figures:
        ensemble = f", ensemble of {len(figures['runs'])} runs"
    else:
        ensemble = ""
    yield _by_class(f"{split}{ensemble}", figures)
    for column, groups in figures.get("by", {}).items():
        without_cuts = re.sub(r":[-0-9., ]+$", "", column)
        for value, part in groups.items():
            yield _by_class(f"{without_cuts}: {value}", part)
    runs = figures.get("runs", {})
    for name, part in runs.items():
        yield _by_class(f"The run {name}", part)
    for name, part in figures.get("comparison", {}).items():
        tests = [*part["auroc"].items(), ("mean", part["mean_auroc"])]
        rows = [
            [what, _number(t["difference"], "+.4f"), _range(t["interval"]), _number(t["p"], ".3f")]
            for what, t in tests
            if t
        ]
        header = ["class", "difference", "95% interval", "p"]
        yield FigureTable(f"The AUROC of {name}, less that of {next(iter(runs))}", header, rows)


def _by_class(title: str, figures: Figures) -> FigureTable:
    rows = [
        [
            name,
            *(f"{figures[count][name]:,}" for count in ("positives", "negatives")),
            _number(area, ".4f"),
            _range(figures["auroc_interval"][name]),
            *(_number(figures[k][name], ".3g" if k == "threshold" else ".3f") for k in _RATES),
        ]
        for name, area in figures["auroc"].items()
    ]
    mean = [_number(figures["mean_auroc"], ".4f"), _range(figures["mean_auroc_interval"])]
    return FigureTable(
        f"{title} ({figures['count']:,} images of {figures['patients']:,} patients)",
        ["class", "positives", "negatives", "AUROC", "95% interval", *_RATES.values()],
        [*rows, ["mean", "", "", *mean, *[""] * len(_RATES)]],
    )


def _number(value: Any, form: str) -> str:
    return "none" if value is None else format(value, form)


def _range(ends: list[float] | None) -> str:
    if ends is None:
        return "none"
    return f"{ends[0]:.3f} to {ends[1]:.3f}"


def recipe_rows(about: dict[str, Any], epochs_trained: int) -> list[tuple[str, str]]:
    """What `run.json` says was trained. An earlier release's says less."""
    resolution = about.get("resolution")
    options = about.get("options", {}) | about.get("batching", {})
    options |= {name: about.get(name) for name in ("global_batch_size", "fold", "match")}
    options.pop("seed", None)
    facts = {
        "Model": about.get("own_model") or about.get("model"),
        "First weights": about.get("weights"),
        "Resolution": resolution and f"{resolution} px, from images of {about['size']} px",
        "Seed": about.get("seed"),
        "Epochs": f"{epochs_trained} of {about['epochs']}" if "epochs" in about else None,
        "Chosen epoch": about.get("chosen_epoch"),
        "Options": _text({name: value for name, value in options.items() if _is_set(name, value)}),
        "Versions": about.get("versions"),
        "Command": about.get("command"),
    }
    if about.get("chosen_epoch"):
        facts["Chosen epoch"] = f"{about['chosen_epoch']}, by its validation {options['best']}"
    rows = [(name, "not recorded" if fact is None else _text(fact)) for name, fact in facts.items()]
    rows += [("Earlier command", command) for command in about.get("earlier_commands", ())]
    if about.get("without"):
        rows.append(("Left out", f"{len(about['without']):,} images or patients"))
    return rows


def _is_set(name: str, value: Any) -> bool:
    return bool(value) or (name == "warmup" and value is not None)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_nested_text(part)}" for name, part in value.items())
    if isinstance(value, list):
        return ", ".join(map(_nested_text, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _nested_text(value: Any) -> str:
    return f"({_text(value)})" if isinstance(value, dict | list) else _text(value)
