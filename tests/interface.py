"""Today's public names, signatures and flags. Run it to add new ones to `interface.json`."""

import argparse
import inspect
import json
from pathlib import Path

import tfpipe
from tfpipe.cli import parser

PINNED = Path(__file__).with_name("interface.json")


def current():
    names = dict(_names("tfpipe", tfpipe)) | dict(_names("tfpipe.torch", tfpipe.torch))
    return names | dict(_flags("tfpipe", parser()))


def _names(prefix, module):
    for name in module.__all__:
        value, title = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            yield from _names(title, value)
        elif inspect.isclass(value):
            made_by_users = name in ("World", "RawFeature", "ImageFeature", "Foreground", "Field")
            made_by_users |= name == "Loader"
            yield title, _parameters(value) if made_by_users else []
            for member, held in vars(value).items():
                if member[0] != "_" and (inspect.isfunction(held) or isinstance(held, property)):
                    yield f"{title}.{member}", _parameters(held) if callable(held) else []
        else:
            yield title, _parameters(value) if callable(value) else []


def _parameters(function):
    """Those that can be given by position carry that position."""
    return [
        f"{f'{at}:' * (p.kind is p.POSITIONAL_OR_KEYWORD)}{p.name}"
        + ("" if p.default is p.empty else f"={p.default!r}")
        + "..." * (p.kind is p.VAR_KEYWORD)
        for at, p in enumerate(inspect.signature(function).parameters.values())
    ]


def _flags(prefix, command):
    flags = []
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{prefix} {name}", inner)
        else:
            for name in action.option_strings or [action.dest]:
                flags += [
                    name + "=" * (not action.required),
                    *(f"{name}={c}" for c in action.choices or ()),
                ]
    yield prefix, flags


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    for name, parts in current().items():
        pinned[name] = list(dict.fromkeys(pinned.get(name, []) + parts))
    lines = [f"  {json.dumps(name)}: {json.dumps(parts)}" for name, parts in sorted(pinned.items())]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
