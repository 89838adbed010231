from tests.server.training.conftest import colours, quick, seeded

__all__ = ["colours", "quick", "seeded"]
