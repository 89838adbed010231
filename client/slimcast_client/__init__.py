"""The device side of Slimcast: fetch, verify, rebuild and run models.

model = Device("/var/lib/slimcast").load("classifier")
scores = model(batch)
"""

from typing import TYPE_CHECKING

from slimcast_client.errors import AlteredError, LinkError, MissingError, SettingError, StoreError
from slimcast_client.system.lazy_names import on_first_use
from slimcast_codec.errors import SlimcastError

if TYPE_CHECKING:
    from slimcast_client.device import Device, Status
    from slimcast_client.diagnosis.metrics import device_metrics
    from slimcast_client.install.health import HealthCheck
    from slimcast_client.install.on_switch import OnSwitch
    from slimcast_client.install.updater import Update
    from slimcast_client.serving.live import LiveBundle, LiveModel
    from slimcast_client.serving.streams.pipeline import AnsweredFrame, stream
    from slimcast_client.stores import Link
__all__ = [
    "AlteredError",
    "AnsweredFrame",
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
    "device_metrics",
    "stream",
]

__getattr__ = on_first_use(
    __name__,
    __all__,
    ".device",
    ".install.on_switch",
    ".install.health",
    ".install.updater",
    ".diagnosis.metrics",
    ".serving.live",
    ".serving.streams.pipeline",
)
