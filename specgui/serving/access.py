"""Who is calling. A loopback address does not mean the owner: a share link's visitors have one too."""

import base64
import hashlib
import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from specgui.engine.reply import Tenant
from specgui.errors import ForbiddenError
from specgui.serving.keyring import Logins, kept_token
from specgui.settings import ServerOptions
from specgui.system.files import data_folder

BROWSER_HEADER, OWNER_HEADER = "x-specgui-browser", "x-specgui-owner"


@dataclass(frozen=True)
class Caller:
    is_owner: bool = False
    visitor: str = "unknown"  # whose conversations these are; empty for the owner's
    address: str = ""  # what limits are counted by, since a browser can take any number of names
    may_use_api: bool = False
    has_credentials: bool = False  # a login, the key or the owner's token
    login: str | None = None
    browser: str = ""  # this browser's own name, under which it kept conversations before it signed in
    is_anonymous: bool = True  # neither the owner, nor a login, nor a browser that has named itself

    @property
    def names(self) -> set[str]:
        return {self.visitor, self.browser or self.visitor}

    def tenant(self, prompt_cache_key: str = "") -> Tenant:
        """An address is no identity, and the API key may be many people's. So an anonymous caller finds in the cache
        only what was sent with the same `prompt_cache_key`; and from the same address, as a key may be easy to guess.
        """
        if not self.is_anonymous:
            whose = [self.visitor, prompt_cache_key]
        else:
            whose = ["anonymous", self.address, prompt_cache_key or secrets.token_hex()]
        cache_key = hashlib.sha256(ascii(whose).encode()).hexdigest()
        # The owner may be another server, which names its own callers by their keys.
        return Tenant(cache_key if self.is_owner else self.address, cache_key)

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


def is_public(options: ServerOptions) -> bool:
    return options.public or options.share or on_a_space() or not is_loopback(options.host)


def is_shared(options: ServerOptions) -> bool:
    """Whether anyone but the owner may call."""
    return is_public(options) or len(options.auth) > 1


class Access:
    def __init__(self, options: ServerOptions) -> None:
        self.is_public, folder = is_public(options), data_folder(options.data_dir)
        self.owner_token = options.owner_token or (kept_token(folder) if self.is_public else secrets.token_urlsafe(24))
        self.tickets = Logins(folder, options.auth)
        self.login_cookie = f"specgui-login-{options.port}"  # a host's cookies go to all its ports
        self.logins = [tuple(login.split(":", 1)) for login in options.auth]
        self.origins = [origin.rstrip("/").lower() for origin in options.allow_origin]
        self.hosts = [host.lower() for host in options.allow_host]
        self.is_locked = bool(options.api_key or options.auth)
        # With logins, those lock the page. On a private server it is the owner's anyway.
        self.key_locks_page = self.is_public and bool(options.api_key) and not self.logins
        self._api_key, self._has_own_proxy = options.api_key, options.public
        self._is_behind_edge = on_a_space() or (options.share and is_loopback(options.host))
        # What a browser keeps in place of the key.
        self.page_pass = hmac.new((options.api_key or "").encode(), b"specgui page", "sha256").hexdigest()

    def unlocks_page(self, secret: str) -> bool:
        return self._api_key is not None and _same(secret, self._api_key) | _same(secret, self.owner_token)

    def is_login(self, user: str, password: str) -> bool:
        return any(_same(user, name) & _same(password, secret) for name, secret in self.logins)

    def identify(self, headers: Mapping[str, str], peer: str, user: str | None, page_pass: str = "") -> Caller:
        """`user` is who has logged in on the page, and `page_pass` what their browser has kept."""
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        keys = [credentials.strip(), *(headers.get(name, "") for name in (OWNER_HEADER, "x-api-key"))]
        if scheme.lower() == "basic":
            with suppress(ValueError):
                name, _, password = base64.b64decode(credentials).decode().partition(":")
                user = name if self.is_login(name, password) else user
        has_token = any(_same(key, self.owner_token) for key in keys)
        has_key = self._api_key is not None and any(_same(key, self._api_key) for key in keys)
        if self.key_locks_page:
            has_key |= _same(page_pass, self.page_pass)
        # Rights follow the login: a browser may still hold the token of whoever used it before.
        is_owner = user == self.logins[0][0] if user else has_token or not self.is_public
        browser, has_credentials = headers.get(BROWSER_HEADER, ""), has_token or has_key or bool(user)
        in_browser = _name_of(user, browser or secrets.token_hex())
        return Caller(
            is_owner=is_owner,
            visitor="" if is_owner else _name_of(user, "") if user else in_browser,
            address=self._address(headers.get("x-forwarded-for", "").split(","), peer),
            may_use_api=has_credentials or not self.is_locked,
            has_credentials=has_credentials,
            login=user,
            browser=in_browser,
            is_anonymous=not (is_owner or user or browser),
        )

    def _address(self, hops: list[str], peer: str) -> str:
        """Each proxy adds the address that it was called from. Hops before our own proxy's are the client's word."""
        address, forwarded = _parsed(peer), [_parsed(hop) for hop in hops]
        if self._is_behind_edge:
            # These are reached only from the internet, so private hops are the service's own, after its edge's.
            address = next((hop for hop in reversed(forwarded) if hop and hop.is_global), forwarded[-1] or address)
        elif self._has_own_proxy and not (address and address.is_global):
            address = forwarded[-1] or address
        if address and address.version == 6:  # one customer has a whole /64
            return str(ipaddress.ip_network((int(address), 64), strict=False)) if address.is_global else str(address)
        return str(address or "unknown")


def _name_of(user: str | None, browser: str) -> str:
    return hashlib.sha256(f"{user}:{browser}".encode()).hexdigest()[:32]


def _parsed(hop: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Some proxies add the port."""
    with_port = re.fullmatch(r"\[(.*)\](?::\d+)?|([\d.]+):\d+", hop.strip())
    try:
        address = ipaddress.ip_address(with_port[1] or with_port[2] if with_port else hop.strip())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())
