"""Rules of the tree that import-linter cannot state."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ["codec/slimcast_codec", "client/slimcast_client", "server/slimcast_server"]
MOST_FILES = 15  # that a reader takes in at a glance


def files_in(top):
    paths = (path.relative_to(ROOT) for path in (ROOT / top).rglob("[!.]*") if path.is_file())
    found = [path for path in paths if not {"__pycache__", "golden"} & set(path.parts)]
    assert found
    return found


def imported_by(path):
    for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""


@pytest.mark.parametrize("top", [*PACKAGES, "tests"])
def test_no_folder_is_a_heap(top):
    counts = Counter(str(path.parent) for path in files_in(top))
    assert not {folder: count for folder, count in counts.items() if count > MOST_FILES}


@pytest.mark.parametrize("top", PACKAGES)
def test_the_source_imports_nothing_that_is_meant_for_tests(top):
    for path in files_in(top):
        if path.suffix == ".py":
            packages = {name.split(".")[0] for name in imported_by(path)}
            assert not packages & {"unittest", "mock", "pytest", "tests"}, path
