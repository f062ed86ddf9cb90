"""`--config FILE.toml`: a command's options in a file, under their flags' names."""

import argparse
import difflib
from typing import Any

from tfpipe.errors import UsageError, shortened


def as_words(parser: argparse.ArgumentParser, typed: list[str]) -> list[str]:
    """The options in the file that `typed` names, as flags, but for those that it overrides."""
    finder = argparse.ArgumentParser(prog="tfpipe", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", action="append", default=[])
    paths = finder.parse_known_args(typed)[0].config
    if not paths:
        return []
    if len(paths) > 1:
        raise UsageError("Give one --config.")
    (path,) = paths

    actions = {a.option_strings[0]: a for a in parser._actions if a.dest != "config"}
    overridden = _overridden(parser, typed)
    words = []
    keys: dict[str, str] = {}
    for key, value in _read(path).items():
        flag = "--" + key.lower().replace("_", "-").removeprefix("--")
        if flag not in actions:
            raise UsageError(f"{path}: {_unknown(key, value, flag, list(actions))}")
        if keys.setdefault(flag, key) != key:
            raise UsageError(f"{path} has both {keys[flag]} and {key}. Keep one.")
        try:
            of_key = _words(flag, actions[flag], value)
        except ValueError as error:
            raise UsageError(
                f"{path}: {key} takes {error}, not {shortened(repr(value))}."
            ) from None
        if actions[flag] not in overridden:
            words += of_key
    return words


def _read(path: str) -> dict[str, Any]:
    import tomlkit

    from tfpipe.storage import handles

    try:
        return tomlkit.parse(handles.read_bytes(path).decode("utf-8-sig")).unwrap()
    except (tomlkit.exceptions.TOMLKitError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{path} is no TOML in UTF-8: {shortened(str(error), 200)}. Its lines are like "
            'epochs = 20 or optimizer = "adamw".'
        ) from None


def _overridden(parser: argparse.ArgumentParser, typed: list[str]) -> set[argparse.Action]:
    """The options that were typed, and those that can't stand beside them."""
    flags = {word.partition("=")[0] for word in typed}
    actions = {action for action in parser._actions if flags.intersection(action.option_strings)}
    for group in parser._mutually_exclusive_groups:
        if actions.intersection(group._group_actions):
            actions.update(group._group_actions)
    return actions


def _unknown(key: str, value: Any, flag: str, flags: list[str]) -> str:
    problem = f"{shortened(key)!r} is no option."
    if isinstance(value, dict):
        return f"{problem} Write the options without a [section]."
    for similar in difflib.get_close_matches(flag, flags, 1):
        return f"{problem} Did you mean {similar.removeprefix('--')}?"
    return f"{problem} --help lists them."


def _words(flag: str, action: argparse.Action, value: Any) -> list[str]:
    """Raises `ValueError` with what the option takes."""
    if action.nargs == 0 or (action.nargs == "?" and isinstance(value, bool)):
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return [flag] if value else [*action.option_strings[1:]]  # `--no-FLAG`, if there is one
    values = [value]
    if action.nargs == "+" and isinstance(value, dict):
        values = [name if v is True else f"{name}={v}" for name, v in value.items()]
    elif action.nargs == "+" and isinstance(value, list):
        if not value:  # leaving it out would mean the default
            raise ValueError("one or more values")
        values = value
    return [f"{flag}={_checked(action, value)}" for value in values]


def _checked(action: argparse.Action, value: Any) -> object:
    if action.choices:
        if str(value).lower() not in action.choices:
            raise ValueError(f"one of {', '.join(action.choices)}")
        return value.lower()
    kind: Any = action.type or str
    wanted = {int: "a whole number", float: "a number", str: "a text in quotes"}[kind]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(wanted)
    try:
        return kind(str(value))
    except ValueError:
        raise ValueError(wanted) from None
