"""The device side of Slimcast: fetch, verify, rebuild and run models.

model = Device("/var/lib/slimcast").load("classifier")
scores = model(batch)
"""

from typing import TYPE_CHECKING

from slimcast_client.errors import AlteredError, LinkError, MissingError, SettingError, StoreError
from slimcast_client.system.lazy_names import on_first_use

if TYPE_CHECKING:
    from slimcast_client.device import Device, Status
    from slimcast_client.install.health import HealthCheck
    from slimcast_client.install.on_switch import OnSwitch
    from slimcast_client.install.updater import Update
    from slimcast_client.serving.live import LiveBundle, LiveModel
    from slimcast_client.stores import Link
    from slimcast_codec.errors import SlimcastError

__all__ = [
    "AlteredError",
    "Device",
    "HealthCheck",
    "Link",
    "LinkError",
    "LiveBundle",
    "LiveModel",
    "MissingError",
    "OnSwitch",
    "SettingError",
    "SlimcastError",
    "Status",
    "StoreError",
    "Update",
]

_HOMES = {
    "Device": "slimcast_client.device",
    "HealthCheck": "slimcast_client.install.health",
    "Link": "slimcast_client.stores",
    "LiveBundle": "slimcast_client.serving.live",
    "LiveModel": "slimcast_client.serving.live",
    "OnSwitch": "slimcast_client.install.on_switch",
    "SlimcastError": "slimcast_codec.errors",
    "Status": "slimcast_client.device",
    "Update": "slimcast_client.install.updater",
}
__getattr__ = on_first_use(__name__, _HOMES)
