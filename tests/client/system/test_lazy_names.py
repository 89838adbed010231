"""A name that is imported on first use is the one that type checkers see."""

import ast
import sys
from importlib import import_module
from pathlib import Path

import pytest

LAZY = [
    "slimcast_client",
    "slimcast_client.stores",
    "slimcast_client.system",
    pytest.param(
        "slimcast_server.packing",
        marks=pytest.mark.skipif(sys.version_info < (3, 10), reason="the server needs Python 3.10"),
    ),
]


@pytest.mark.parametrize("room", LAZY)
def test_every_public_name_comes_from_its_stated_module(room):
    package = import_module(room)
    nodes = ast.walk(ast.parse(Path(package.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: node.module for node in imports for alias in node.names}
    for name in package.__all__:
        home = import_module(homes.get(name, room))
        assert getattr(package, name) is getattr(home, name)
    assert not hasattr(package, "suppress")  # which those modules have too
