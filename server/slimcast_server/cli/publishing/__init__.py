"""The commands that act on a store."""

from slimcast_server.cli.publishing import keys, releases, rollouts, upkeep

COMMANDS = [
    keys.keygen,
    keys.keys,
    releases.publish,
    releases.promote,
    rollouts.rollout,
    rollouts.canaries,
    releases.rollback,
    releases.releases,
    upkeep.gc,
    upkeep.export,
]
