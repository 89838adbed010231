"""The long-running updater: its configuration, its loop, and the reports that it sends."""

from slimcast_client.agent.report import MAX_REPORT_BYTES, DeviceReport

__all__ = ["MAX_REPORT_BYTES", "DeviceReport"]
