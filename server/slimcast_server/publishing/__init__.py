"""Publishing packages to a store, and operating the devices that follow it."""

from slimcast_server.publishing.channel import Published
from slimcast_server.publishing.errors import (
    InterfaceError,
    LabelError,
    PlainError,
    PublishError,
    SecretError,
    UnverifiedError,
)
from slimcast_server.publishing.exporting import Exported, export
from slimcast_server.publishing.garbage import Collected, gc
from slimcast_server.publishing.interfaces import lost_classes
from slimcast_server.publishing.keys import (
    KeyChange,
    KeyPair,
    SecretFile,
    keygen,
    make_secret,
    set_keys,
)
from slimcast_server.publishing.listing import Listed, releases
from slimcast_server.publishing.releasing import promote, publish, rollback, rollout
from slimcast_server.publishing.reports import Fleet, Sighting, fleet, fleets
from slimcast_server.publishing.shipping import PATCH_PAYS
from slimcast_server.publishing.verdicts import Policy, Tally
from slimcast_server.publishing.watching import Watched, watch

__all__ = [
    "PATCH_PAYS",
    "Collected",
    "Exported",
    "Fleet",
    "InterfaceError",
    "KeyChange",
    "KeyPair",
    "LabelError",
    "Listed",
    "PlainError",
    "Policy",
    "PublishError",
    "Published",
    "SecretError",
    "SecretFile",
    "Sighting",
    "Tally",
    "UnverifiedError",
    "Watched",
    "export",
    "fleet",
    "fleets",
    "gc",
    "keygen",
    "lost_classes",
    "make_secret",
    "promote",
    "publish",
    "releases",
    "rollback",
    "rollout",
    "set_keys",
    "watch",
]
