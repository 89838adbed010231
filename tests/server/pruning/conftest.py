import pytest

from tests.server.training.conftest import colours, quick, seeded

__all__ = ["colours", "quick", "seeded"]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    """Let `prune` time its result as few times as it can, since no test judges speed."""
    monkeypatch.setattr("slimcast_server.training.run.TIMING_SECONDS", 0)
