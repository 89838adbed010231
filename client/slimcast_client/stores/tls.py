"""A private certificate authority, and the certificate that a device shows to its store."""

from __future__ import annotations

import ssl
from dataclasses import dataclass
from typing import Any, Dict, Optional

from urllib3.util.ssl_ import create_urllib3_context

from slimcast_client.errors import SettingError
from slimcast_client.stores.base import Link
from slimcast_client.system.paths import local_path


@dataclass(frozen=True)
class Tls:
    """The paths of PEM files that have been found usable."""

    ca: Optional[str]
    cert: Optional[str]
    key: Optional[str]

    @classmethod
    def of(cls, link: Link) -> Tls:
        files = (link.ca, link.client_cert, link.client_key)
        tls = cls(*(str(local_path(file)) if file else None for file in files))
        if tls.key and not tls.cert:
            raise SettingError("A client key was given with no client certificate; give both.")
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if tls.ca:
                trial.load_verify_locations(tls.ca)
        except OSError as error:
            raise _unusable("certificate authority", error, "a PEM file") from None
        try:
            if tls.cert:
                trial.load_cert_chain(tls.cert, tls.key, password="")  # or OpenSSL would prompt
        except OSError as error:
            needed = "a PEM certificate, and its own key with no password"
            raise _unusable("client certificate", error, needed) from None
        return tls

    def pool_options(self, *, own_host: bool) -> Dict[str, Any]:
        """Return urllib3's options. A renewed certificate is read at the next connection."""
        options: Dict[str, Any] = {}
        if self.ca:  # beside the system's, since a private store may redirect to a public one
            options["ssl_context"] = context = create_urllib3_context()
            context.load_default_certs()
            context.load_verify_locations(self.ca)
        if self.cert and own_host:
            options.update(cert_file=self.cert, key_file=self.key)
        return options


def _unusable(what: str, error: OSError, needed: str) -> SettingError:
    cause = "its contents do not fit" if isinstance(error, ssl.SSLError) else error.strerror
    return SettingError(f"The {what} cannot be used ({cause}); give the path of {needed}.")
