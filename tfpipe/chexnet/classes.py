"""Which classes of two sets are the same finding."""

from collections.abc import Mapping, Sequence

from tfpipe.arguments import as_list
from tfpipe.errors import UsageError
from tfpipe.tables import spelling

Match = Mapping[str, str] | Sequence[str] | str

_SYNONYMS = (
    ("Effusion", "Pleural Effusion"),
    ("Edema", "Oedema", "Pulmonary Edema", "Pulmonary Oedema"),
    ("Infiltration", "Infiltrate", "Infiltrates"),
    ("Fibrosis", "Pulmonary Fibrosis"),
    ("Emphysema", "Pulmonary Emphysema"),
    ("Mass", "Lung Mass", "Pulmonary Mass"),
    ("Nodule", "Lung Nodule", "Pulmonary Nodule"),
    ("Hernia", "Hiatal Hernia"),
    ("Lung Opacity", "Airspace Opacity"),
    ("Support Devices", "Support Device"),
)


def plain(name: str) -> str:
    """`name` without case, spaces and `_`. Other marks stay: `COVID+` is not `COVID-`."""
    return spelling(name).replace("_", "").replace(" ", "")


_MEANING = {plain(name): plain(names[0]) for names in _SYNONYMS for name in names}


def pairs(match: Match, names: Sequence[str]) -> list[tuple[str, str]]:
    """Parses `--match A=B` into pairs of `plain` names. Both must be among `names`."""
    given = match.items() if isinstance(match, Mapping) else (m.split("=") for m in as_list(match))
    known, found = set(map(plain, names)), []
    for pair in given:
        if len(pair) != 2 or not known.issuperset(map(plain, pair)):
            raise UsageError(
                f"--match takes two classes, as in A=B, not {'='.join(pair)!r}. "
                f"The classes are {', '.join(dict.fromkeys(names))}."
            )
        found.append((plain(pair[0]), plain(pair[1])))
    return found


def places(
    wanted: Sequence[str], there: Sequence[str], same: Sequence[tuple[str, str]] = ()
) -> list[int]:
    """Each wanted class's index in `there`, or -1.

    The user's pairs in `same` take precedence, then equal names, and then synonyms.
    """

    def meaning(name: str) -> str:
        return _MEANING.get(plain(name), plain(name))

    own = {plain(name): at for at, name in enumerate(there)}
    chosen = {b: a for a, b in same if a in own and b not in own}
    chosen |= {a: b for a, b in same if b in own}
    found = [
        there.index(name)
        if name in there and plain(name) not in chosen
        else own.get(chosen.get(plain(name), plain(name)), -1)
        for name in wanted
    ]
    for at, name in enumerate(wanted):
        if found[at] < 0:
            alike = [
                i for i, n in enumerate(there) if meaning(n) == meaning(name) and i not in found
            ]
            if len(alike) > 1:
                raise UsageError(
                    f"The class {name!r} could be {' or '.join(repr(there[i]) for i in alike)}. "
                    f"Choose one, as in --match '{name}={there[alike[0]]}'."
                )
            found[at] = alike[0] if alike else -1
    return found


def union(sets: Sequence[Sequence[str]], same: Sequence[tuple[str, str]] = ()) -> list[str]:
    """The first set's classes, and then those that the others add."""
    classes: list[str] = []
    for names in sets:
        matched = places(classes, names, same)
        classes += [name for at, name in enumerate(names) if at not in matched]
    return classes
