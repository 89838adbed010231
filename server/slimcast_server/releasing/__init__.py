"""The week's work in one call: pull, pack, gate, publish and watch. Start at `pipeline.release`."""

from slimcast_server.releasing.gates import Verdict
from slimcast_server.releasing.pipeline import GateError, Released, release
from slimcast_server.releasing.plan import Plan, ReleaseError

__all__ = ["GateError", "Plan", "ReleaseError", "Released", "Verdict", "release"]
