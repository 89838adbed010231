"""Choosing the way to a web server: direct, or through the proxy that the environment names."""

from __future__ import annotations

from typing import Any, Dict, Optional, Tuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from slimcast_client.errors import SettingError
from slimcast_client.stores.tls import Tls


class Routes:
    """The connection pools of one store, by `http_proxy`, `https_proxy` and `no_proxy`."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._pools: Dict[Tuple[Optional[str], bool], urllib3.PoolManager] = {}

    def pool_for(self, url: str, *, own_host: bool) -> urllib3.PoolManager:
        parts = urlsplit(url)
        proxy = getproxies().get(parts.scheme)
        if proxy and proxy_bypass(parts.netloc):
            proxy = None
        if (proxy, own_host) not in self._pools:
            tls = self._tls.pool_options(own_host=own_host)
            pool = _through(proxy, parts.scheme, tls) if proxy else urllib3.PoolManager(**tls)
            self._pools[proxy, own_host] = pool
        return self._pools[proxy, own_host]


def _through(proxy: str, scheme: str, tls: Dict[str, Any]) -> urllib3.ProxyManager:
    try:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=unquote(url.auth or "") or None)
        return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=headers, **tls)
    except ValueError:
        raise SettingError(
            f"The proxy in {scheme}_proxy is not a URL such as http://host:3128; correct it, or "
            "list the store's host in no_proxy."
        ) from None
