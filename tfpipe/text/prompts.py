"""One text from several columns. A template here numbers its columns, as in "{0}\\n\\n{1}"."""

import functools
import re
import string
from collections.abc import Sequence
from typing import Any

from tfpipe.arguments import is_list
from tfpipe.errors import UsageError

_GAP = "\n\n"


def columns_and_template(
    task: str, text: Any, prompt: Any, messages: Any
) -> tuple[Any, str | None]:
    """From `from_text`'s options: the columns of the text, and the template that joins them."""
    if sum(option is not None for option in (text, prompt, messages)) > 1:
        raise UsageError("Give only one of text, prompt and messages.")
    if messages is not None:
        if isinstance(messages, bool) or is_list(messages):
            raise UsageError(f"messages names one column, such as 'messages', not {messages!r}.")
        return messages, None
    if prompt is not None:
        return _numbered(prompt)
    if task == "plain" or not is_list(text) or len(text) < 2:
        return text, None
    template = _GAP.join(f"{{{number}}}" for number in range(len(text)))
    return list(text), template + _GAP * (task == "answer")


def _numbered(prompt: Any) -> tuple[list[str], str]:
    try:
        pieces = list(string.Formatter().parse(prompt))
    except (TypeError, ValueError):
        pieces = []
    names = [name for _, name, _, _ in pieces if name is not None]
    if not names or not all(names) or any(spec or kind for _, _, spec, kind in pieces):
        raise UsageError(
            "prompt is a text with the names of columns in braces, such as 'Q: {question}', not "
            f"{prompt!r:.100}. Write any other brace twice."
        )
    columns = list(dict.fromkeys(names))
    template = ""
    for literal, name, _, _ in pieces:
        template += literal.replace("{", "{{").replace("}", "}}")
        if name:
            template += f"{{{columns.index(name)}}}"
    return columns, template


def filled(template: str, cells: Sequence[str]) -> str:
    """Leaves out each paragraph whose columns are all empty."""
    text = ""
    for paragraph, columns in _paragraphs(template):
        if not columns or any(cells[column].strip() for column in columns):
            text += paragraph.format(*cells)
        elif not paragraph.endswith(_GAP):  # the last one
            text = text.removesuffix(_GAP)
    return text


@functools.lru_cache(8)
def _paragraphs(template: str) -> list[tuple[str, list[int]]]:
    return [
        (paragraph, [int(name) for _, name, _, _ in string.Formatter().parse(paragraph) if name])
        for paragraph in re.split(f"(?<={_GAP})", template)
    ]
