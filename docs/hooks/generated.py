"""MkDocs hooks: pages that come from outside docs/, and a check that the site stands alone."""

import posixpath
import re
from pathlib import Path
from typing import Any

import reference
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[2]
_FROM_ROOT = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}
_LINK = re.compile(r"(?<=\]\()[^():#\s]+")  # a relative link's path
_OUTSIDE = re.compile(r"""<(?!a\s)\w+\s[^>]*\b(?:src|href)=["']?(?:https?:)?//[^>]*""")


def on_files(files: Files, config: Any) -> Files:
    """Links are written to work in the repository. Here they are led to the site's pages."""
    texts = {page: (Path(name), (_ROOT / name).read_text()) for name, page in _FROM_ROOT.items()}
    for file in list(files.documentation_pages()):
        texts[file.src_uri] = Path("docs", file.src_uri), file.content_string
        files.remove(file)
    pages: dict[str, str] = {}
    for page, (source, text) in texts.items():
        pages[page] = _LINK.sub(lambda link, at=source: _on_site(at, link[0], pages), text)
    packages = reference.pages()
    pages["api.md"] += "\n| Package | Holds |\n|---|---|\n"
    for package, text in packages.items():
        pages[f"api/{package}.md"] = text
        summary = text.split("\n\n")[1]
        pages["api.md"] += f"| [`canter.{package}`](api/{package}.md) | {summary} |\n"
    (section,) = (entry["API"] for entry in config.nav if "API" in entry)
    section[1:] = [f"api/{package}.md" for package in packages]
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def _on_site(source: Path, link: str, pages: dict[str, str]) -> str:
    """Where a link in `source` leads on the site. A script that it names is added to `pages`."""
    path = posixpath.normpath(posixpath.join(source.parent.as_posix(), link))
    if path.endswith(".py") and (_ROOT / path).exists():
        page = f"source/{path}.md"
        pages[page] = f"# {path}\n\n````python\n{(_ROOT / path).read_text()}````\n"
        return page
    return _FROM_ROOT.get(path, path.removeprefix("docs/"))


def on_post_page(output: str, page: Any, config: Any) -> None:
    if found := _OUTSIDE.search(output):
        raise PluginError(f"{page.file.src_uri} would load from another host: {found[0]}>")
