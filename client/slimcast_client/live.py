"""A loaded model that can take up a new release between two inferences."""

from __future__ import annotations

import logging

from slimcast_client.install.contents import verified_active
from slimcast_client.install.folder import ModelFolder
from slimcast_client.model import Model
from slimcast_codec.errors import SlimcastError

log = logging.getLogger(__name__)


class LiveModel(Model):
    """It stays on the release that it loaded, whatever happens on disk, until `refresh`."""

    def __init__(self, folder: ModelFolder, runtime: str = "auto") -> None:
        self._folder, self._asked = folder, runtime
        while True:
            self._considered = active = verified_active(folder)
            chosen = active.prepared.runtime if runtime == "auto" else runtime
            try:
                super().__init__(folder.release(active.id), runtime=chosen, cache=folder.cache)
                break
            except (SlimcastError, OSError):
                if folder.state().active == active:  # else it went while loading
                    raise
        self.release = active.id

    def refresh(self) -> bool:
        """Move to the active release if that is another one, and say whether it did.

        With nothing new, this reads one small file. Both releases are in memory for a moment. If
        the new one cannot be loaded, that is logged once and the old one goes on serving.
        """
        try:
            active = self._folder.state().active
            if self._session is None or active is None or active == self._considered:
                return False
            self._considered = active
            vars(self).update(vars(LiveModel(self._folder, self._asked)))
        except (SlimcastError, OSError) as error:
            log.warning("%s stays on the release that it has. %s", self._folder.name, error)
            return False
        return True
