"""Chats through the tokenizer's own template, and which of their tokens are the assistant's.

Few templates mark the assistant's turns. In the others, a turn is what the chat gains over the
prompt that asks for it, so it ends with the token that stops the model.
"""

import bisect
import itertools
import os
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tfpipe.errors import UsageError, import_extra
from tfpipe.storage import identity
from tfpipe.text import tasks
from tfpipe.text.adapters import EncodedTexts, Tokenizer, as_tokenizer
from tfpipe.text.items import Chat
from tfpipe.text.rows import BadRow

Messages = list[dict[str, Any]]
Render = Callable[..., str]  # takes messages, and `add_generation_prompt`

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "\ue000"  # a character for private use, in place of an answer
_rendering = threading.Lock()  # a template notes its marked turns in state that threads share


def tokenizer_for_chats(given: Any) -> Tokenizer:
    if isinstance(given, str | os.PathLike):
        given = _load(os.fspath(given))
    tokenizer = as_tokenizer(given, None)
    if not (tokenizer.located and getattr(given, "chat_template", None)):
        raise UsageError(
            "messages= needs a Hugging Face tokenizer with a chat template and a tokenizer.json: "
            "that of an instruction-tuned model, or one whose chat_template you have set."
        )
    settings = [given.chat_template, given.special_tokens_map]
    key = [tokenizer.key, identity.digest(settings)]
    return replace(tokenizer, key=key, chats=partial(_encode, given, tokenizer.located))


def _load(name: str) -> Any:
    transformers = import_extra("transformers", "transformers")
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"The tokenizer {name} can't be loaded ({str(error).strip().splitlines()[0]}). "
            "Without a network, give the folder that save_pretrained wrote."
        ) from error


def _encode(given: Any, located: Callable[[list[str]], Any], chats: list[Chat]) -> EncodedTexts:
    with _rendering:
        texts, turns = zip(*(_rendered(given, chat) for chat in chats), strict=True)
    encodings = located(list(texts))  # the template has added the special tokens
    return tasks.counted([e.ids for e in encodings], list(map(_flags, encodings, turns)))


def _rendered(given: Any, chat: Chat) -> tuple[str, list[range]]:
    """The chat's text, and the characters of each of the assistant's turns."""
    messages = chat.messages
    template = given.get_chat_template(tools=chat.tools)
    if _MARKS_TURNS.search(template):
        utilities = import_extra("transformers.utils.chat_template_utils", "transformers")
        (text,), (marked,) = utilities.render_jinja_template(
            [messages],
            tools=chat.tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **given.special_tokens_map,
        )
        return text, [range(start, stop) for start, stop in marked]
    render = partial(given.apply_chat_template, tools=chat.tools, tokenize=False)
    text = render(messages)
    answers = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    return text, [_turn(render, messages, number, text) for number in answers]


def _turn(render: Render, messages: Messages, number: int, text: str) -> range:
    prompt = render(messages[:number], add_generation_prompt=True)
    answered = render(messages[: number + 1]) if number + 1 < len(messages) else text
    if text.startswith(answered) and answered.startswith(prompt):
        return range(len(prompt), len(answered))
    return _turn_by_stand_in(render, messages, number, text)


def _turn_by_stand_in(render: Render, messages: Messages, number: int, text: str) -> range:
    """For a template that writes a turn otherwise once more follow, as to drop its reasoning."""
    changed = list(messages)
    changed[number] = messages[number] | {"content": _STAND_IN}
    before, found, after = render(changed).partition(_STAND_IN)
    if not (found and text.endswith(after)):
        raise BadRow(
            f"has the message {number}, which can't be found in the template's text. Mark the "
            "assistant's turns in the template with {% generation %}."
        )
    closing = render(changed[: number + 1]).partition(_STAND_IN)[2]
    start = _alike(before, text)
    return range(start, len(text) - len(after) + _alike(closing, after))


def _alike(first: str, second: str) -> int:
    """How many characters two texts have in common at their start."""
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second)))


def _flags(encoding: Any, turns: list[range]) -> list[int]:
    """A 1 for each token that ends inside a turn. A token may begin with the space before one."""
    tokens = range(len(encoding))
    flags = [0] * len(tokens)

    def ending_after(character: int) -> int:
        return bisect.bisect_right(tokens, character, key=lambda n: encoding.token_to_chars(n)[1])

    for turn in turns:
        first = ending_after(turn.start)
        stop = ending_after(turn.stop)
        flags[first:stop] = [1] * (stop - first)
    return flags
