"""The device side of Slimcast: fetch, verify, rebuild and run models.

    model = Device("/var/lib/slimcast").load("classifier")
    scores = model(batch)

Each name is imported on first use, so that a command waits only for what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slimcast_client.device import Device, Status
    from slimcast_client.install.health import HealthCheck
    from slimcast_client.install.on_switch import OnSwitch
    from slimcast_client.install.updater import Update
    from slimcast_client.live import LiveBundle, LiveModel
    from slimcast_client.stores import Link
    from slimcast_codec.errors import SlimcastError

__all__ = [
    "Device",
    "HealthCheck",
    "Link",
    "LiveBundle",
    "LiveModel",
    "OnSwitch",
    "SlimcastError",
    "Status",
    "Update",
]

_HOMES = {
    "Device": "slimcast_client.device",
    "HealthCheck": "slimcast_client.install.health",
    "Link": "slimcast_client.stores",
    "LiveBundle": "slimcast_client.live",
    "LiveModel": "slimcast_client.live",
    "OnSwitch": "slimcast_client.install.on_switch",
    "SlimcastError": "slimcast_codec.errors",
    "Status": "slimcast_client.device",
    "Update": "slimcast_client.install.updater",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
