"""Publishing packages to a store, and operating the devices that follow it."""

from slimcast_server.publishing.channel import Published
from slimcast_server.publishing.errors import InterfaceError, PublishError, UnverifiedError
from slimcast_server.publishing.garbage import Collected, gc
from slimcast_server.publishing.keys import KeyChange, KeyPair, keygen, set_keys
from slimcast_server.publishing.listing import Listed, releases
from slimcast_server.publishing.releasing import promote, publish, rollback, rollout
from slimcast_server.publishing.reports import Fleet, Sighting, fleet
from slimcast_server.publishing.succession import PATCH_PAYS

__all__ = [
    "PATCH_PAYS",
    "Collected",
    "Fleet",
    "InterfaceError",
    "KeyChange",
    "KeyPair",
    "Listed",
    "PublishError",
    "Published",
    "Sighting",
    "UnverifiedError",
    "fleet",
    "gc",
    "keygen",
    "promote",
    "publish",
    "releases",
    "rollback",
    "rollout",
    "set_keys",
]
