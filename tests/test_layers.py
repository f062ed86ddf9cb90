"""Imports point down the table in docs/architecture.md, with no cycle and none hidden."""

import ast
import graphlib
import re

from tests.support import ROOT

FILES = sorted(path for path in (ROOT / "tfpipe").rglob("*") if path.suffix in (".py", ".pyi"))


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = set(map(module_of, FILES))


def home_of(name):
    """The module that a dotted name is, or lies in."""
    while name not in MODULES:
        name = name.rpartition(".")[0]
    return name


def dotted_names(path):
    """What the file imports, at any depth, what it takes from `tfpipe`, and names in strings."""
    package = module_of(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[:1] if node.level else []
            yield from (".".join(filter(None, [*start, node.module, a.name])) for a in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "tfpipe":
            yield f"tfpipe.{node.attr}"
        elif isinstance(node, ast.Constant) and re.fullmatch(r"tfpipe\.[\w.]+", str(node.value)):
            yield node.value


# The root only gathers public names, so a use of one counts as an import of its module.
PUBLIC = {
    name.rpartition(".")[2]: home_of(name) for name in dotted_names(ROOT / "tfpipe/__init__.pyi")
}


def imports():
    graph = {module: set() for module in MODULES - {"tfpipe"}}
    for path in FILES:
        if module_of(path) == "tfpipe":
            continue
        for name in dotted_names(path):
            if name.startswith("tfpipe."):
                home = home_of(name)
                if home == "tfpipe":
                    home = PUBLIC.get(name.split(".")[1])
                graph[module_of(path)] |= {home} - {None, module_of(path)}
    return graph


def layers():
    """Each module or package that the table names, and its row."""
    table = (ROOT / "docs/architecture.md").read_text().partition("| Layer |")[2].split("\n\n")[0]
    rows = [row.split("|")[1] for row in table.splitlines()[2:]]
    return {
        f"tfpipe.{name}": number
        for number, row in enumerate(rows)
        for name in re.findall(r"`([\w.]+)`", row)
    }


def test_imports_point_down():
    level = layers()
    assert level.keys() <= MODULES

    def layer_of(module):
        return max((name for name in level if f"{module}.".startswith(f"{name}.")), key=len)

    upward = [
        (module, used)
        for module, uses in imports().items()
        for used in uses
        if module != "tfpipe.__main__"
        and layer_of(used) != layer_of(module)
        and level[layer_of(used)] >= level[layer_of(module)]
    ]
    assert not upward


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # raises for a cycle
    assert order.index("tfpipe.core.source") < order.index("tfpipe.core.pipeline")


def test_hidden_imports_are_seen():
    graph = imports()
    assert "tfpipe.volumes.whole_scans" in graph["tfpipe.volumes"]  # a lazy export
    assert "tfpipe.bench.suite" in graph["tfpipe.cli.bench"]  # inside a function
    assert "tfpipe.training.fit" in graph["tfpipe.cluster.trial"]  # as `tfpipe.fit`
