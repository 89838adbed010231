"""Public names that are imported on first use, so that a command waits only for what it needs."""

from importlib import import_module
from typing import Any, Callable, Collection


def on_first_use(package: str, public: Collection[str], *modules: str) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which finds its `public` names in these modules.

    They are imported in turn until one has the name, so the quickest to import comes first.
    """

    def find(name: str) -> Any:
        if name in public:
            for module in modules:
                if hasattr(home := import_module(module, package), name):
                    return getattr(home, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
