"""Every Python block in the README and the manual runs, and its links and names hold."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import environment, serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "tests" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A `text` block straight after one shows what it prints.
BLOCK = re.compile(
    r"^```python\n(.*?)^```\n(?:\n(?:It prints:|输出：)\n\n```text\n(.*?)^```)?", re.M | re.S
)
BLOCKS = [
    pytest.param(*found.groups(), id=f"{page.name}-{number}")
    for page in PAGES
    for number, found in enumerate(BLOCK.finditer(page.read_text("utf-8")), 1)
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving("--files", tmp_path_factory.mktemp("files")) as running:
        yield running


@pytest.mark.parametrize("code, output", BLOCKS)
@pytest.mark.usefixtures("uncovered")
def test_block_runs(code, output, server, tmp_path):
    (script := tmp_path / "block.py").write_text(code.replace("8765", str(server.port)), "utf-8")
    env = environment(PYTHONIOENCODING="utf-8")  # As on a console; a Windows pipe is narrower.
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, timeout=100
    )
    assert done.returncode == 0, done.stderr.decode()
    if output:
        assert done.stdout.decode().split() == output.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def definitions(body, prefix=""):
    """The dotted name of each class, function and constant in a module's statements."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from definitions(node.body, f"{prefix}{node.name}.")
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name
        elif isinstance(node, ast.Assign):
            yield prefix + ast.unparse(node.targets[0])
        elif isinstance(node, ast.AnnAssign):
            yield prefix + ast.unparse(node.target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_that_a_page_names_exists(page):
    text = page.read_text("utf-8")
    # The walkthrough's tables repeat the file's name in the next cell.
    links = re.findall(r"\[`([\w./]+)`\]\(([^)]+\.py)\)(?: \| `(\S+\.py)`)?", text)
    for name, path, repeated in links:
        source = ast.parse((page.parent / path).read_text("utf-8"))
        assert path.endswith(name) or name in definitions(source.body), f"{name} in {path}"
        assert path.endswith(repeated)
    for path in re.findall(r"`((?:jac_proto|bindings|docs|scripts|tests)/[\w./]*)`", text):
        assert (ROOT / path).exists() or (page.parent / path).exists(), path
