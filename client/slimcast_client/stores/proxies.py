"""Choosing the way to a web server: direct, or through the proxy that the environment names."""

from __future__ import annotations

from typing import Dict, Optional
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from slimcast_client.errors import SettingError


class Routes:
    """The connection pools of one store, by `http_proxy`, `https_proxy` and `no_proxy`."""

    def __init__(self) -> None:
        self._pools: Dict[Optional[str], urllib3.PoolManager] = {}

    def pool_for(self, url: str) -> urllib3.PoolManager:
        parts = urlsplit(url)
        proxy = getproxies().get(parts.scheme)
        if proxy and proxy_bypass(parts.netloc):
            proxy = None
        if proxy not in self._pools:
            self._pools[proxy] = _through(proxy, parts.scheme) if proxy else urllib3.PoolManager()
        return self._pools[proxy]


def _through(proxy: str, scheme: str) -> urllib3.ProxyManager:
    try:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=unquote(url.auth or "") or None)
        return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=headers)
    except ValueError:
        raise SettingError(
            f"The proxy in {scheme}_proxy is not a URL such as http://host:3128; correct it, or "
            "list the store's host in no_proxy."
        ) from None
