"""Asks a router that a launcher has started about its cluster."""

import json
import os
import ssl
import urllib.request
from http.client import HTTPException
from typing import Any


def ask_about_cluster(url: str) -> dict[str, Any]:
    """Its /v1/cluster, or nothing until the router listens."""
    # The router is our own child, and its certificate need not name this address.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(0, trusting))
    keys = os.environ.get("BATON_API_KEYS", "").replace(",", " ").split()
    opener.addheaders = [("Authorization", f"Bearer {key}") for key in keys[:1]]
    try:
        with opener.open(f"{url}/v1/cluster", timeout=5) as response:
            return dict(json.load(response))
    except (OSError, HTTPException):
        return {}
