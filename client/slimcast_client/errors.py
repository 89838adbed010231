"""What can go wrong between a store and a device."""

from slimcast_codec.errors import SlimcastError


class SettingError(SlimcastError):
    """An option, an address or a configuration file cannot be used as it is."""


class StoreError(SlimcastError):
    """A file could not be read from the store, or written to it."""


class LinkError(StoreError):
    """The network or the server failed in a way that a retry may fix."""


class PortalError(StoreError):
    """A web page came in place of the file."""


class ClockError(StoreError):
    """This machine's clock is too wrong for TLS or for signed requests."""


class AccessError(StoreError):
    """Credentials are missing, wrong, or do not allow the request."""


class NoStoreError(StoreError):
    """The bucket or the folder does not exist."""


class MissingError(StoreError):
    """The store has no such file."""


class AlteredError(StoreError):
    """A file in the store does not have the size or the hash that was signed."""


class DiskFullError(SlimcastError):
    """The device has no room for the release."""


class NotInstalledError(SlimcastError):
    """The device does not have the release that was asked for."""


class DamagedError(SlimcastError):
    """An installed release is damaged, and cannot be rebuilt from what the device has."""


class UnhealthyError(SlimcastError):
    """The channel's release has not passed the user's health command."""


class OnSwitchError(SlimcastError):
    """The user's on-switch command failed. The switch stands, and the command is still due."""


class NoVariantError(SlimcastError):
    """The channel's release has variants, and none of them suits this device."""


class FailedBeforeError(SlimcastError):
    """The channel's release has failed on this device, and is not tried again unasked."""
