"""Token windows beside a memory map in a DataLoader, and chats beside `datasets.map`.

This module must not import TensorFlow, since the peers fork.
"""

import csv
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe.bench import measure
from tfpipe.bench.report import Report
from tfpipe.distributed.world import allowed_cores
from tfpipe.errors import import_extra
from tfpipe.timing import rate, timed

BATCH = 32
LENGTH = 1024
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OURS = "tfpipe"
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` holds banking77/train.csv and ag_news/test.csv, whose texts are made into chats."""
    with measure.fresh_process() as call:
        return call(_both, work, data, quick)


def _both(work: Path, data: Path | None, quick: bool) -> Report:
    tokens, chats, rounds = (2**17, 64, 1) if quick else (2**27, 6000, 3)
    report = Report(
        "tokens",
        f"{tokens:,} tokens in windows of {LENGTH:,}, batch {BATCH}; {chats:,} chats of "
        f"{'real texts, for SmolLM2' if data else 'made-up words'}; {rounds} rounds",
    )
    _chats(report, work, data, chats, rounds)
    write_tokens(work / "tokens.bin", tokens)
    _windows(report, work / "tokens.bin", 0.05 if quick else 1.5, rounds)
    return report


def write_tokens(path: Path, count: int) -> None:
    part = np.random.default_rng(0).integers(50_000, size=2**17, dtype=np.uint16)
    with open(path, "wb") as file:
        for start in range(0, count, len(part)):
            file.write(part[: count - start].data)


def _ours(path: Path, epochs: int) -> Any:
    data = tfpipe.from_tokens(path, LENGTH, "uint16", global_batch_size=BATCH)
    return tfpipe.torch.Loader(data, epochs)


@dataclass
class _Windows:
    """A window and its labels as int64, from any start. An array of starts gives a whole batch."""

    path: Path

    @cached_property
    def windows(self) -> np.ndarray:
        tokens = np.memmap(self.path, np.uint16, "r")
        return np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, starts: Any) -> tuple[np.ndarray, np.ndarray]:
        ids = self.windows[starts]
        return ids[..., :-1].astype(np.int64), ids[..., 1:].astype(np.int64)


def _data_loader(path: Path, seconds: float, batched: bool, workers: int) -> float:
    loading = import_extra("torch.utils.data", "bench")
    windows = _Windows(path)

    def batches_of_starts() -> Iterator[np.ndarray]:
        random = np.random.default_rng(0)
        while True:
            yield from random.integers(len(windows), size=(1024, BATCH))

    if batched:
        options: dict[str, Any] = {"sampler": batches_of_starts(), "batch_size": None}
    else:
        options = {"batch_sampler": batches_of_starts()}
    return rate(loading.DataLoader(windows, num_workers=workers, **options), BATCH, seconds, 50)


def _windows(report: Report, path: Path, seconds: float, rounds: int) -> None:
    ways = {_OURS: lambda: rate(_ours(path, 10**6), BATCH, seconds, 50)}
    goals = {}
    for batched, name in ((False, "a window at a time"), (True, "indexed by whole batches")):
        trial = partial(_data_loader, path, seconds / 2, batched)
        (workers,) = measure.fastest(trial, [(0,), (2,)])
        goals[name] = f"A DataLoader, {name} (workers: {workers})"
        ways[goals[name]] = partial(_data_loader, path, seconds, batched, workers)
    rates = measure.medians(ways, rounds)
    report.compare("Token windows", "Windows/s", rates)
    for name, way in goals.items():
        report.at_least(1, f"Windows: tfpipe ÷ a DataLoader, {name}", rates[_OURS] / rates[way])


def _chats(report: Report, work: Path, data: Path | None, count: int, rounds: int) -> None:
    datasets = import_extra("datasets", "bench")
    datasets.disable_progress_bars()
    questions, answers = _real_texts(data) if data else _made_up_texts()
    tokenizer = _tokenizer(None if data else answers)
    chats = datasets.Dataset.from_dict({"messages": list(_made_chats(questions, answers, count))})
    chats.save_to_disk(work / "chats")
    chats = datasets.load_from_disk(work / "chats")

    def ours() -> float:
        with tempfile.TemporaryDirectory(dir=work) as cache:
            build = partial(tfpipe.from_text, chats, tokenizer, messages="messages")
            return count / timed(lambda: build(cache_dir=cache, global_batch_size=BATCH))

    def peer(processes: int | None, rows: int) -> float:
        with tempfile.TemporaryDirectory(dir=work) as cache:
            options: dict[str, Any] = {"batched": True, "batch_size": rows, "num_proc": processes}
            options |= {"remove_columns": "messages", "cache_file_name": f"{cache}/ids.arrow"}
            return count / timed(partial(chats.map, partial(_ids_of, tokenizer), **options))

    settings = list(itertools.product((None, len(allowed_cores())), (256, 1000)))
    processes, rows = measure.fastest(peer, settings[: None if rounds > 1 else 1])
    theirs = f"`datasets.map`, ids alone (`num_proc={processes}`, `batch_size={rows}`)"
    rates = measure.medians({_OURS: ours, theirs: partial(peer, processes, rows)}, rounds)
    report.compare("Tokenizing chats", "Chats/s", rates)
    report.at_least(1, "Chats: tfpipe ÷ `datasets.map`", rates[_OURS] / rates[theirs])


def _ids_of(tokenizer: Any, rows: dict[str, Any]) -> dict[str, Any]:
    return {"input_ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}


def _real_texts(data: Path) -> tuple[list[str], list[str]]:
    with open(data / "banking77/train.csv", newline="", encoding="utf-8") as file:
        questions = [row["text"] for row in csv.DictReader(file)]
    with open(data / "ag_news/test.csv", newline="", encoding="utf-8") as file:
        return questions, [body for _, _, body in csv.reader(file)]


def _made_up_texts() -> tuple[list[str], list[str]]:
    numbers = np.random.default_rng(0).zipf(1.5, (2000, 40)) % 10_000
    answers = [" ".join(f"w{number:x}" for number in row) for row in numbers]
    return [answer[:50] for answer in answers], answers


def _made_chats(questions: list[str], answers: list[str], count: int) -> Iterator[list[Any]]:
    """Of one to four turns, whose answers have one to five texts."""
    random = np.random.default_rng(0)
    for turns in random.integers(1, 5, count):
        messages = []
        for _ in range(turns):
            parts = random.integers(len(answers), size=random.integers(1, 6))
            messages += [
                {"role": "user", "content": questions[random.integers(len(questions))]},
                {"role": "assistant", "content": " ".join(answers[part] for part in parts)},
            ]
        yield messages


def _tokenizer(learn_from: list[str] | None) -> Any:
    """SmolLM2's, or one that needs no download."""
    transformers = import_extra("transformers", "bench")
    if learn_from is None:
        return transformers.AutoTokenizer.from_pretrained(MODEL)
    learned = import_extra("tokenizers", "bench").ByteLevelBPETokenizer()
    learned.train_from_iterator(
        learn_from, 2000, show_progress=False, special_tokens=["<s>", "</s>"]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=learned, chat_template=_TEMPLATE)
