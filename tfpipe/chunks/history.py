"""Telling whether a job is the one that was begun: the same input, steps and functions."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfpipe.errors import UsageError
from tfpipe.storage.identity import differences, digest

History = Sequence[dict[str, Any]]
IDENTITY = "identity"  # in a step that runs the user's code: text that names it, or None
_LIBRARIES = ("numpy", "scipy", "skimage")
# Stored steps of tfpipe 0.1.0 and 0.2.0 told functions apart by these.
_EARLIER_KEYS = ("code", "values", "probe", "means")


def identity_of_key(key: object) -> str | None:
    """The identity of a function whose version the user has named."""
    if key is not None and not (isinstance(key, str) and key):
        raise UsageError(f"key is a name for the function's version, such as 'v1', not {key!r}.")
    return key and f"key {key}"


def identity_of_library(function: object) -> str | None:
    """The identity of a function of NumPy, SciPy or scikit-image, which their version settles."""
    home = getattr(function, "__module__", None) or ""
    name = getattr(function, "__name__", "")
    library = home.partition(".")[0]
    if library not in _LIBRARIES or getattr(sys.modules.get(home), name, None) is not function:
        return None
    return f"{home}.{name} {sys.modules[library].__version__}"


def functions_identity(steps: History) -> str | None:
    """A digest of all the steps' functions, or None if any of them is unknown.

    What a function computes can't be told from its code, which may read anything.
    """

    def identities(steps: History) -> list[str | None]:
        masks = [name for step in steps for name in identities(step.get("mask") or ())]
        return [step[IDENTITY] for step in steps if IDENTITY in step] + masks

    names = identities(steps)
    return None if None in names else digest(names)


def still_holds(note: Mapping[str, Any], now: str | None) -> bool:
    """Whether the result with this note is what the functions of that `identity` would give.

    Notes of tfpipe 0.1.0 and 0.2.0 have no identity. A key vouches for those results too.
    """
    return now is not None and note.get(IDENTITY, now) == now


def as_json(steps: Any) -> Any:
    """A history as JSON. It calls the functions that stand for costly values, such as `content`."""
    return json.loads(json.dumps(steps, default=lambda find: find()))


class StepChange(NamedTuple):
    text: str
    of_input: bool = False  # of the input's or a mask's data, and not of a setting


def changes(stored: History, now: History) -> list[StepChange]:
    """The differences between a job's stored steps and today's.

    A key that only one side has belongs to another release, and isn't compared. Nor is the
    identity of a function, whose results are computed anew if it has changed.
    """
    before, after = ([step["step"] for step in steps] for steps in (stored, now))
    if before != after:
        return [StepChange(f"steps: were {before}, are now {after}")]
    changed = []
    for old, new in zip(stored, now, strict=True):
        for key, was, is_now in sorted(differences(old, new), key=lambda change: change.key):
            title = f"{old['step']}, {key}"
            if key in (IDENTITY, *_EARLIER_KEYS):
                continue
            if key == "source" and "content" in old and "content" in new:
                continue  # the same content may lie elsewhere
            if key == "mask" and was and is_now:
                inner = changes(was, is_now)
                changed += [StepChange(f"{title}, {text}", of_input) for text, of_input in inner]
            else:
                text = f"{title}: was {was}, is now {is_now}"
                changed.append(StepChange(text, of_input=old["step"] == "read"))
    return list(dict.fromkeys(changed))
