"""Why a store was left as it was."""

from slimcast_codec.errors import SlimcastError


class PublishError(SlimcastError):
    """The change cannot be made to the channel as it stands."""


class UnverifiedError(PublishError):
    """The channel's record is not signed by a key that the publisher trusts."""


class InterfaceError(PublishError):
    """Applications written for the channel's release could not use the new one."""


class LabelError(PublishError):
    """A label is malformed, unknown, or names other contents."""


class PlainError(PublishError):
    """A release that is meant to be secret would be stored unencrypted."""


class SecretError(PublishError):
    """A release would be encrypted with a retired secret, or with one that nobody chose for it."""


class UnsafeStoreError(PublishError):
    """The store ignores conditional writes."""


class BusyError(PublishError):
    """Another command is at work on the store."""
