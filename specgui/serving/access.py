"""Who is calling. A loopback address does not mean the owner: a share link's visitors have one too."""

import base64
import hashlib
import ipaddress
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from specgui.errors import ForbiddenError
from specgui.settings import ServerOptions

BROWSER_HEADER, OWNER_HEADER = "x-specgui-browser", "x-specgui-owner"


@dataclass(frozen=True)
class Caller:
    is_owner: bool = False
    visitor: str = "unknown"  # whose conversations these are; empty for the owner's
    address: str = ""  # what limits are counted by, since a browser can take any number of names
    may_use_api: bool = False

    def require_owner(self, doing: str) -> None:
        if not self.is_owner:
            raise ForbiddenError(f"Only the owner can {doing}.")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def on_a_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


class Access:
    def __init__(self, options: ServerOptions) -> None:
        self.is_public = options.public or options.share or on_a_space() or not is_loopback(options.host)
        self.owner_token = options.owner_token or secrets.token_urlsafe(24)
        self.logins = [tuple(login.split(":", 1)) for login in options.auth]
        self.is_locked = bool(options.api_key or options.auth)
        self._api_key, self._is_proxied = options.api_key, options.public or options.share or on_a_space()

    def is_login(self, user: str, password: str) -> bool:
        return any(_same(user, name) & _same(password, secret) for name, secret in self.logins)

    def identify(self, headers: Mapping[str, str], peer: str, user: str | None) -> Caller:
        """`user` is who has logged in on the page."""
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        keys = [credentials.strip(), *(headers.get(name, "") for name in (OWNER_HEADER, "x-api-key"))]
        if scheme.lower() == "basic":
            with suppress(ValueError):
                name, _, password = base64.b64decode(credentials).decode().partition(":")
                user = name if self.is_login(name, password) else user
        has_token = any(_same(key, self.owner_token) for key in keys)
        has_key = self._api_key is not None and any(_same(key, self._api_key) for key in keys)
        is_owner = has_token or (user == self.logins[0][0] if user else not self.is_public)
        browser = headers.get(BROWSER_HEADER) or secrets.token_hex()
        return Caller(
            is_owner=is_owner,
            visitor="" if is_owner else hashlib.sha256(f"{user}:{browser}".encode()).hexdigest()[:32],
            address=self._address(headers, peer),
            may_use_api=has_token or has_key or bool(user) or not self.is_locked,
        )

    def _address(self, headers: Mapping[str, str], peer: str) -> str:
        """Behind a proxy, the last public address that it vouches for. Earlier ones are the client's own word."""
        hops = headers.get("x-forwarded-for", "").split(",") if self._is_proxied else []
        for hop in reversed([*hops, peer]):
            with suppress(ValueError):
                if (address := ipaddress.ip_address(hop.strip())).is_global:
                    # One IPv6 customer has a whole /64.
                    return str(address if address.version == 4 else ipaddress.ip_network((address, 64), strict=False))
        return peer


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())
