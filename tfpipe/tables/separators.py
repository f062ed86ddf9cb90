"""Which character separates a table's cells."""

import csv
import itertools
from collections import Counter

from tfpipe.storage import PathLike
from tfpipe.tables.decoding import SAMPLE, lines

_ENOUGH = 0.3  # the share of rows that must have one width


def detect(path: PathLike, spaces: bool, prose: bool, quoted: bool) -> str:
    """The separator that gives the most rows the same number of cells."""
    sample = list(itertools.islice(filter(str.strip, lines(path)), SAMPLE))
    by_suffix = "\t" if ".tsv" in str(path).lower()[-8:] else ","

    def score(separator: str) -> tuple[float, bool]:
        text = [" ".join(line.split()) for line in sample] if separator == " " else sample
        rows = list(csv.reader(text, delimiter=separator, quotechar='"' if quoted else None))
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        if not prose or separator == "\t":
            return share, True
        # In a sentence, a space follows a comma or a semicolon.
        tight = sum(any(cell[:1].strip() for cell in cells[1:]) for cells in rows)
        if 2 * tight >= widths.total():
            return share, True
        below_titles = itertools.dropwhile(lambda cells: len(cells) < 2, rows)
        in_all = by_suffix != "\t" and all(len(cells) > 1 for cells in below_titles)
        return share if in_all else 0, False

    scores = {separator: score(separator) for separator in "\t;,"}
    best = max(scores, key=scores.__getitem__)
    if scores[best][0] > _ENOUGH:
        return best
    return " " if spaces and score(" ")[0] > 0.5 else by_suffix
