"""Publishing packages to a store, and operating the devices that follow it."""

from slimcast_server.publishing.channels.canaries import Canaries, canaries, set_canaries
from slimcast_server.publishing.channels.channel import Published
from slimcast_server.publishing.channels.listing import Listed, releases
from slimcast_server.publishing.errors import (
    InterfaceError,
    LabelError,
    PlainError,
    PublishError,
    SecretError,
    UnverifiedError,
)
from slimcast_server.publishing.fleets.census import Tally
from slimcast_server.publishing.fleets.cohorts import Checked, Cohort, Comparison, Share
from slimcast_server.publishing.fleets.comparing import Finding
from slimcast_server.publishing.fleets.metrics import fleet_metrics
from slimcast_server.publishing.fleets.overview import Fleet, fleet, fleets
from slimcast_server.publishing.fleets.policy import Policy
from slimcast_server.publishing.fleets.reports import Sighting
from slimcast_server.publishing.fleets.savings import Savings
from slimcast_server.publishing.fleets.watching import Watched, watch
from slimcast_server.publishing.keys import (
    KeyChange,
    KeyPair,
    SecretFile,
    keygen,
    make_secret,
    set_keys,
)
from slimcast_server.publishing.releasing import promote, publish, rollback, rollout
from slimcast_server.publishing.shipping.exporting import Exported, export
from slimcast_server.publishing.shipping.garbage import Collected, gc
from slimcast_server.publishing.shipping.interfaces import lost_classes, require_same_interface
from slimcast_server.publishing.shipping.pulling import Pulled, Standing, pull, standing

__all__ = [
    "Canaries",
    "Checked",
    "Cohort",
    "Collected",
    "Comparison",
    "Exported",
    "Finding",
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
    "Pulled",
    "Savings",
    "SecretError",
    "SecretFile",
    "Share",
    "Sighting",
    "Standing",
    "Tally",
    "UnverifiedError",
    "Watched",
    "canaries",
    "export",
    "fleet",
    "fleet_metrics",
    "fleets",
    "gc",
    "keygen",
    "lost_classes",
    "make_secret",
    "promote",
    "publish",
    "pull",
    "releases",
    "require_same_interface",
    "rollback",
    "rollout",
    "set_canaries",
    "set_keys",
    "standing",
    "watch",
]
