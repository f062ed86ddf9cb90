"""Which classes of two sets are the same finding."""

from collections.abc import Mapping, Sequence

from tfpipe.arguments import as_list
from tfpipe.errors import UsageError, some_names
from tfpipe.tables import spelling

ClassMatches = Mapping[str, str] | Sequence[str] | str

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


def plain_name(name: str) -> str:
    """`name` without case, spaces and `_`. Other marks stay: `COVID+` is not `COVID-`."""
    return spelling(name).replace("_", "").replace(" ", "")


_MEANING = {plain_name(name): plain_name(names[0]) for names in _SYNONYMS for name in names}


def pairs(match: ClassMatches, names: Sequence[str]) -> list[tuple[str, str]]:
    """Parses `--match A=B` into pairs of `plain` names. Both must be among `names`."""
    given = match.items() if isinstance(match, Mapping) else (m.split("=") for m in as_list(match))
    known = set(map(plain_name, names))
    parsed = []
    for pair in given:
        if len(pair) != 2 or not known.issuperset(map(plain_name, pair)):
            raise UsageError(
                f"--match takes two classes, as in A=B, not {'='.join(pair)!r}. "
                f"The classes are {some_names(dict.fromkeys(names))}."
            )
        parsed.append((plain_name(pair[0]), plain_name(pair[1])))
    return parsed


def places(
    wanted: Sequence[str], there: Sequence[str], same: Sequence[tuple[str, str]] = ()
) -> list[int]:
    """Each wanted class's index in `there`, or -1.

    The user's pairs in `same` take precedence, then equal names, and then synonyms.
    """

    def meaning(name: str) -> str:
        return _MEANING.get(plain_name(name), plain_name(name))

    place_of = {plain_name(name): place for place, name in enumerate(there)}
    paired = {b: a for a, b in same if a in place_of and b not in place_of}
    paired |= {a: b for a, b in same if b in place_of}

    def by_name(name: str) -> int:
        if name in there and plain_name(name) not in paired:
            return there.index(name)
        return place_of.get(paired.get(plain_name(name), plain_name(name)), -1)

    matched = list(map(by_name, wanted))
    for number, name in enumerate(wanted):
        if matched[number] >= 0:
            continue
        free = (place for place in range(len(there)) if place not in matched)
        alike = [place for place in free if meaning(there[place]) == meaning(name)]
        if len(alike) > 1:
            raise UsageError(
                f"The class {name!r} could be {' or '.join(repr(there[i]) for i in alike)}. "
                f"Choose one, as in --match '{name}={there[alike[0]]}'."
            )
        if alike:
            matched[number] = alike[0]
    return matched


def union(sets: Sequence[Sequence[str]], same: Sequence[tuple[str, str]] = ()) -> list[str]:
    """The first set's classes, and then those that the others add."""
    classes: list[str] = []
    for names in sets:
        matched = places(classes, names, same)
        classes += [name for place, name in enumerate(names) if place not in matched]
    return classes
