"""The manual's links lead somewhere, and its commands have the options that it gives them."""

import re
from pathlib import Path

import pytest

from slimcast_client.cli import main as device
from slimcast_server.cli import main as server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PROGRAMS = {"slimcast": server, "slimcast-device": device}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    for program, name, rest in re.findall(r"(?:^|`)(slimcast\S*) (\w+)([^`#\n]*)", text, re.M):
        if program in PROGRAMS and name.islower() and name not in ("record", "key"):
            options = {o for each in PROGRAMS[program].commands[name].params for o in each.opts}
            assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= options, (name, rest)
