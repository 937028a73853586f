"""MkDocs hooks that build the site from pages which are written to be read in the repository.

A page links to any file by its relative path, even to a file outside docs/. MkDocs cannot follow
such a link, so these hooks give each linked file a page of the site and point the link there.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_for_filename

ROOT = Path(__file__).parents[1]
# A code block matches too, so that nothing inside one is taken for a link.
LINK = re.compile(r"^```.*?^```|\]\((?!\w+:)(?P<path>[^)#\s]+)", re.M | re.S)
STATE_DIAGRAM = re.compile(r"^```mermaid\nstateDiagram-v2\n(.*?)^```", re.M | re.S)


def on_files(files, config):
    """Add the README, every file that a page links to, and the colours of highlighted code."""
    pending = ["README.md", *(f"docs/{page.src_uri}" for page in files.documentation_pages())]
    seen = set()
    while pending:
        path = pending.pop()
        if path in seen or not (ROOT / path).is_file():  # MkDocs reports a broken link itself.
            continue
        seen.add(path)
        if path.endswith(".md"):
            links = [found["path"] for found in LINK.finditer(read(path)) if found["path"]]
            pending += [resolve(link, path) for link in links]
        if site_path(path) not in files.src_uris:
            files.append(File.generated(config, site_path(path), content=site_content(path)))
    colours = HtmlFormatter().get_style_defs(".highlight")
    files.append(File.generated(config, "pygments.css", content=colours))
    return files


def on_page_markdown(markdown, page, **_):
    """Rewrite what GitHub and MkDocs read differently."""
    here = page.file.src_uri
    source = "README.md" if here == "index.md" else f"docs/{here}".removeprefix("docs/repository/")

    def relink(found):
        if not found["path"]:
            return found[0]
        target = site_path(resolve(found["path"], source))
        return "](" + posixpath.relpath(target, posixpath.dirname(here) or ".")

    markdown = STATE_DIAGRAM.sub(as_table, LINK.sub(relink, markdown))
    # GitHub needs a bar escaped even inside a table's code, where MkDocs would show the backslash.
    return re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown, flags=re.M)


def site_path(path):
    """Where the site has the file that is at `path` in the repository."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/") and path.endswith((".md", ".png", ".json")):
        return path.removeprefix("docs/")
    return f"repository/{path}" if path.endswith(".md") else f"repository/{path}.html"


def site_content(path):
    """A Markdown file as it is, or any other as a listing in HTML."""
    if path.endswith(".md"):
        return read(path)
    listing = HtmlFormatter(full=True, title=path, linenos="inline", encoding="utf-8")
    return highlight(read(path), get_lexer_for_filename(path), listing)


def as_table(diagram):
    """A state diagram as a table, because drawing it would load Mermaid from another host."""
    moves = re.findall(r"(\w+) --> (\w+): (.*)", diagram[1])
    rows = [f"| {before} | {trigger} | {after} |" for before, after, trigger in moves]
    return "\n".join(["| In state | This | Leads to |", "|---|---|---|", *rows])


def resolve(link, page):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def read(path):
    return (ROOT / path).read_text("utf-8")
