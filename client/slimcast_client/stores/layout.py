"""Where things lie in a store."""

from slimcast_codec.releases.records import check_name

KEY_LIST = "keys.json"
MODELS = "models/"
REPORTS = "reports/"


def model_prefix(name: str) -> str:
    return f"{MODELS}{check_name(name, 'model name')}/"


def channels_prefix(name: str) -> str:
    return f"{model_prefix(name)}channels/"


def channel_key(name: str, channel: str) -> str:
    return f"{channels_prefix(name)}{check_name(channel, 'channel')}.json"


def blobs_prefix(name: str) -> str:
    return f"{model_prefix(name)}blobs/"


def leases_prefix(name: str) -> str:
    return f"{model_prefix(name)}leases/"


def report_key(device: str, name: str) -> str:
    """The device comes first, so that a policy can confine it to a prefix of its own."""
    return f"{REPORTS}{check_name(device, 'device id')}/{check_name(name, 'model name')}.json"
