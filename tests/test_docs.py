"""The manual's links lead somewhere, and its commands have the options that it gives them."""

import re
import runpy
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = [".ci", "benchmarks", "client", "codec", "deploy", "docs", "server", "tests"]
FILES = [
    path
    for path in sorted([*ROOT.iterdir(), *(p for top in FOLDERS for p in (ROOT / top).rglob("*"))])
    if path.is_file() and not {"__pycache__", "golden"} & set(path.relative_to(ROOT).parts)
]
PAGES = [path for path in FILES if path.suffix == ".md"]
COMMANDS = runpy.run_path(str(ROOT / "docs/generate_commands.py"))

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@lru_cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them, which numbers a heading that is repeated."""
    found = []
    for opening, heading in zip(blocks(page), blocks(page)[1:]):
        if opening.type == "heading_open":
            text = "".join(token.content for token in heading.children)
            found.append(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-"))
    return {
        f"{each}-{found[:place].count(each)}" if each in found[:place] else each
        for place, each in enumerate(found)
    }


def inline(page):
    return [token for block in blocks(page) for token in block.children or ()]


def links(page):
    addresses = (token.attrs.get("href", token.attrs.get("src")) for token in inline(page))
    return [urlsplit(address) for address in addresses if address is not None]


def target(page, link):
    return (page.parent / unquote(link.path)).resolve() if link.path else page


def exists(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


@each_page
def test_every_link_leads_somewhere(page):
    for link in links(page):
        if link.scheme:  # the tests have no network, so only the form is checked
            assert link.scheme == "https" and "." in link.netloc, link.geturl()
        else:
            file = target(page, link)
            assert link.geturl() and ROOT in file.parents, link.geturl()
            assert exists(file, link.fragment), link.geturl()
    assert not [t.content for t in inline(page) if t.type == "text" and "](" in t.content]


def test_every_page_that_a_file_names_by_its_path_exists():
    # The one exception is a page of onnx-tensorrt.
    for file in FILES:
        text = file.read_text(encoding="utf-8", errors="replace")
        for path, anchor in re.findall(r"(?<![\w/])(docs/[\w/-]+\.\w+)(?:#([\w-]+))?", text):
            assert path == "docs/operators.md" or exists(ROOT / path, anchor), (file, path)


def test_the_index_lists_every_page_and_every_picture_is_shown():
    index = ROOT / "docs/README.md"
    listed = {target(index, link) for link in links(index)}
    unlisted = [page.name for page in set(index.parent.rglob("*.md")) - listed - {index}]
    assert not unlisted, "Give each a line in docs/README.md."
    shown = {target(page, link) for page in PAGES for link in links(page)}
    assert not {*index.parent.rglob("*.png"), *index.parent.rglob("*.jpg")} - shown


@each_page
def test_every_command_has_the_options_that_a_page_gives_it(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    calls = re.findall(r"(?:^|^\$ |`|/bin/)(slimcast(?:-device)?) ([a-z]+)([^`#\n]*)", text, re.M)
    for program, name, rest in calls:
        if name not in ("record", "key"):  # the first words of the store's signed formats
            command = COMMANDS["PROGRAMS"][program].commands[name]
            options = {o for each in command.params for o in (*each.opts, *each.secondary_opts)}
            given = set(re.findall(r" (--?[a-z][\w-]*)", rest))
            assert given <= {*options, "--help"}, (name, rest)


def test_the_reference_of_commands_is_current():
    current = COMMANDS["PAGE"].read_text(encoding="utf-8") == COMMANDS["page"]()
    assert current, "A command's help has changed. Run: python docs/generate_commands.py"
