"""Who a device is. /etc/machine-id is not used, because cloned disk images share it."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Optional

from slimcast_codec.releases.records import NAME, check_name

SERIAL_FILES = (
    Path("/sys/firmware/devicetree/base/serial-number"),  # Jetson, Raspberry Pi
    Path("/sys/class/dmi/id/product_serial"),  # PCs, where only root may read it
)
# What makers leave in the field: words with no digit, one digit repeated, or counting up.
_PLACEHOLDER = re.compile(r"\D*|(.)\1*|0?123456789?0?")


def device_identity(configured: Optional[str] = None) -> Optional[str]:
    """The configured id, or else the hardware's serial number, if it has a real one."""
    if configured is not None:
        return check_name(configured, "device id")
    for path in SERIAL_FILES:
        with suppress(OSError):
            serial = path.read_text("latin-1").strip("\0 \n").replace(" ", "-")
            if NAME.fullmatch(serial) and not _PLACEHOLDER.fullmatch(serial):
                return serial
    return None
