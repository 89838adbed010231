"""What this device has, and how fast a release runs on it."""

from slimcast_client.diagnosis.bench import Benchmark

__all__ = ["Benchmark"]
