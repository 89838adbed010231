"""Following a channel: reading its record, and remembering enough to refuse an older one."""

from __future__ import annotations

import logging
from typing import Dict, Optional

from msgspec.structs import replace

from slimcast_client.errors import MissingError, SettingError
from slimcast_client.install.folder import ModelFolder
from slimcast_client.stores.base import Link, Store, Version
from slimcast_client.stores.download import persevere
from slimcast_client.stores.layout import channel_key
from slimcast_client.system.keyfiles import KeyFiles, read_public_keys
from slimcast_codec.releases.documents import decode
from slimcast_codec.releases.records import DEFAULT_CHANNEL, MAX_RECORD_BYTES, Record, check_name
from slimcast_codec.releases.signing import ChannelFile
from slimcast_codec.releases.trust import accept_record, newest_key_list, require_unrevoked

log = logging.getLogger(__name__)


class Subscription:
    """One model's channel in a store. With no `channel`, it is the one that the device follows.

    It keeps the last file that it read, so that asking again is one conditional request.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        channel: Optional[str],
        *,
        trust: KeyFiles,
        root: KeyFiles,
        link: Link,
    ) -> None:
        self.store, self.name, self.link = store, check_name(name, "model name"), link
        self.channel = None if channel is None else check_name(channel, "channel")
        self._trusted, self._roots = read_public_keys(trust), read_public_keys(root)
        if not self._trusted and not self._roots:
            raise SettingError("No key is trusted; name the publisher's .pub file, or a root key.")
        self._known: Dict[str, Version] = {}  # by channel

    def forget(self) -> None:
        """Make the next request unconditional."""
        self._known.clear()

    def require_published(self) -> None:
        """Check that the store has the channel, for a model that the device has never followed."""
        self._read(self.channel or DEFAULT_CHANNEL)

    def verified_record(self, folder: ModelFolder) -> Record:
        followed = folder.state().channel
        channel = self.channel or followed or DEFAULT_CHANNEL
        file = self._read(channel)

        # The list is saved first: a revocation counts even if the record beside it is refused.
        endorsed = newest_key_list(file.key_list, folder.state().endorsed, self._roots)
        state = folder.change(lambda state: replace(state, endorsed=endorsed))
        record, seen = accept_record(
            file.record,
            self.name,
            channel,
            trusted=self._trusted,
            endorsed=endorsed,
            seen=state.seen.get(channel),
        )
        others = (other.state().endorsed for other in ModelFolder.all_in(folder.device))
        require_unrevoked(file.record.key, endorsed, filter(None, others), self._roots)
        folder.change(lambda state: state.following(record, seen))
        if followed not in (None, channel):
            log.info("%s now follows channel %s in place of %s.", self.name, channel, followed)
        return record

    def _read(self, channel: str) -> ChannelFile:
        key = channel_key(self.name, channel)
        known = self._known.pop(channel, None)  # a file that does not parse is not worth keeping
        try:
            version = persevere(lambda: self.store.read(key, MAX_RECORD_BYTES, known), self.link)
        except MissingError:
            raise MissingError(
                f"{self.store} has no channel {channel} of {self.name}; check the address, the "
                "name and the channel, or publish a release."
            ) from None
        file = decode(version.data, ChannelFile, f"The record of {self.name}/{channel}")
        self._known[channel] = version
        return file
