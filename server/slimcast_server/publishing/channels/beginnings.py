"""A first release to a store, a model or a channel. A slip in a name looks just like one."""

from __future__ import annotations

from collections.abc import Sequence

from slimcast_client.stores import KEY_LIST
from slimcast_server.errors import some_of
from slimcast_server.publishing.channels.channel import channel_names, model_names
from slimcast_server.publishing.errors import PublishError
from slimcast_server.publishing.store.writable import WritableStore, read_if_there

NAMES_SHOWN = 10


def beginning(store: WritableStore, name: str, channel: str) -> str | None:
    """Return what to tell a publisher whose release begins something that no device follows yet."""
    if channels := channel_names(store, name):
        return None if channel in channels else _beside("channel", channel, name, channels)
    if models := [each for each in model_names(store) if each != name]:
        return _beside("model", name, str(store), models)
    if read_if_there(store, KEY_LIST):
        return f"Created a new model, {name}, in {store}."
    return new_store(store)


def new_store(store: WritableStore) -> str:
    return f"Created a new store at {store}, so no device has updated from it yet."


def _beside(kind: str, new: str, owner: str, known: Sequence[str]) -> str:
    """Refuse a name that differs only in case, which a USB stick could not tell apart either."""
    if twin := next((each for each in known if each.lower() == new.lower()), None):
        raise PublishError(
            f"{owner} has no {kind} {new}, but has {twin}; use that spelling, or another name."
        )
    return f"Created a new {kind}, {new}, in {owner}, beside {some_of(known, NAMES_SHOWN)}."
