"""Who may use the server: whoever has its key, or else programs on this machine."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from fastapi import Request

from surestep.errors import SurestepError
from surestep.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    # The user has chosen to serve other machines without a key.
    is_open: bool = False

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise SurestepError("the API key must be printable ASCII, not empty, with no spaces around it")

    def allows_listening_on(self, host: str) -> bool:
        return self.api_key is not None or self.is_open or is_loopback(host)

    async def require(self, http: Request) -> None:
        if self.api_key is not None:
            scheme, _, key = http.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode(), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
                raise ApiError(401, "invalid_api_key", message)
            return
        # Any site that the user visits can post a form to this machine, or point its own name at it.
        origin, address = http.headers.get("origin"), http.headers.get("host", "")
        if origin is not None and origin.partition("://")[2] != address:
            raise ApiError(403, "forbidden_origin", f"pages from {origin!r} may not use this server")
        # Not from `http.url`, which puts the server's own address in the place of a malformed header.
        host = re.sub(r":\d+$", "", address).strip("[]")
        if not self.is_open and not is_loopback(host):
            message = f"without an API key the server answers only as localhost, not as {host!r}"
            raise ApiError(403, "forbidden_host", message)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
