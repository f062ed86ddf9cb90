"""What mkdocs takes from outside docs/: the README, its table of pages, and the public names."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
TOP_PAGES = {
    "index.md": "README.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}


def on_config(config: Any) -> None:
    """The navigation follows the README's table of pages, whose first column begins each group."""
    row = r"^\|(.*?)\| \[(.+?)\]\((.+?\.md)\) \|"
    config.nav = [{"Home": "index.md"}]
    for group, title, page in re.findall(row, _top_page("README.md"), re.MULTILINE):
        if group.strip():
            pages: list[dict[str, str]] = []
            config.nav.append({group.strip(" *"): pages})
        pages.append({title: page})


def on_files(files: Any, config: Any) -> None:
    for page, name in TOP_PAGES.items():
        files.append(File.generated(config, page, content=_top_page(name)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "api.md":
        return markdown
    return "\n\n".join([markdown, *_reference("tfpipe"), *_reference("tfpipe.torch")])


def _top_page(name: str) -> str:
    """A page at the top of the checkout, with its links as they are from inside docs/."""
    return (ROOT / name).read_text("utf-8").replace("](docs/", "](")


def _reference(name: str) -> Iterator[str]:
    """A section with each name of a package's `__all__`, and then one for each subpackage."""
    package = importlib.import_module(name)
    public = {f"{name}.{own}": getattr(package, own) for own in package.__all__}
    subpackages = [path for path, value in public.items() if inspect.ismodule(value)]
    yield f"## {name}\n\n{inspect.getdoc(package)}"
    for path in public:
        if path not in subpackages:
            yield f"::: {path}\n    options: {{heading: {path}, toc_label: {path}}}"
    for path in subpackages:
        yield from _reference(path)
