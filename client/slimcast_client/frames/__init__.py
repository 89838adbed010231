"""Checking a release on the device's own frames. Only a child process reads or runs anything."""

from slimcast_client.frames.checking import check_on_frames, checker_on

__all__ = ["check_on_frames", "checker_on"]
