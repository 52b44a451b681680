"""The documentation's examples run, its option table matches `OPTIONS`, and its links resolve."""

import re
import sys

import pytest

from worker_killer._core.settings import OPTIONS, PLAIN_OPTIONS

from ..support.server import ROOT, SOURCE_TEXT, Server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCKS = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
PREAMBLE = "from app import wsgi as app\n"  # The examples assume that the user has defined `app`.


@pytest.mark.parametrize("block_id", CODE_BLOCKS)
def test_example_loads(manage_server, directory, block_id):
    (directory / "example.py").write_text(PREAMBLE + CODE_BLOCKS[block_id])
    script = manage_server(Server(directory, [sys.executable, "-c", "import example"]))
    assert (script.process.wait(60), script.log) == (0, "")


@pytest.mark.smoke
def test_every_option_is_documented():
    rows = dict(re.findall(r"^\| `(\w+)`( \*)? \|.*\|.*\|$", (ROOT / "docs/options.md").read_text(), re.MULTILINE))
    assert rows == {name: " *" * (name in PLAIN_OPTIONS) for name in OPTIONS}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.smoke
def test_troubleshooting_lists_exactly_the_log_events():
    source = SOURCE_TEXT + (ROOT / "_worker_killer_startup.py").read_text()
    patterns = (
        r'log_(?:info|warning|error)\(\s*"(\w+)"',
        r'log_(?:event|once)\(\s*[^"\n]+,\s*"(\w+)"',
        r'"(\w+)": \(logging\.',
        r"\[event=(\w+)\]",
    )
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"`(\w+)`", "".join(first_cells)))
    assert documented == {event for pattern in patterns for event in re.findall(pattern, source)}
