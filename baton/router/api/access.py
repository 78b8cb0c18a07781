"""Who may come in: API keys, TLS, and the rule for listening beyond loopback."""

import hashlib
import hmac
import ipaddress
import os
import re
import ssl
from codecs import BOM_UTF8
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

from baton.config.schema import SecurityConfig
from baton.errors import ConfigError
from baton.router.api.failures import ForbiddenError, UnauthenticatedError

KEYS_VARIABLE = "BATON_API_KEYS"
ADMIN_KEYS_VARIABLE = "BATON_ADMIN_KEYS"


class ApiKeys:
    """With no keys in the environment, everyone is let in. An administrator's key also serves as a client's."""

    def __init__(self) -> None:
        self._clients, self._admins = _read_keys(KEYS_VARIABLE), _read_keys(ADMIN_KEYS_VARIABLE)
        if set(self._clients) & set(self._admins):
            raise ConfigError(f"{ADMIN_KEYS_VARIABLE}: must not share a key with {KEYS_VARIABLE}")
        self.required = bool(self._clients)

    def check(self, authorization: object, x_api_key: str | None = None) -> None:
        if self.required and not _is_among(_offered(authorization, x_api_key), self._clients + self._admins):
            raise UnauthenticatedError("the API key is not valid")

    def check_admin(self, authorization: object, x_api_key: str | None, origin: str | None) -> None:
        if not self._clients and not self._admins:
            if origin is not None:  # any page that the operator opens could otherwise send orders to loopback
                raise ForbiddenError(f"a web page needs a key of {ADMIN_KEYS_VARIABLE} to administer the cluster")
        elif not _is_among(offered := _offered(authorization, x_api_key), self._admins):
            if _is_among(offered, self._clients):
                raise ForbiddenError(f"this is a client's key; administration takes one of {ADMIN_KEYS_VARIABLE}")
            raise UnauthenticatedError(f"the key is not one of {ADMIN_KEYS_VARIABLE}")


def _read_keys(variable: str) -> list[bytes]:
    given = os.environ.get(variable, "").strip()
    keys = [key.strip() for key in given.split(",") if key.strip()]
    if (given and not keys) or not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise ConfigError(f"{variable}: must be keys of printable ASCII without spaces, separated by commas")
    return [_digest(key) for key in keys]


def _offered(authorization: object, x_api_key: str | None) -> list[bytes]:
    """Anthropic's clients send both headers if both of their variables are set."""
    scheme, _, bearer = (authorization if isinstance(authorization, str) else "").partition(" ")
    if offered := [_digest(key.strip()) for key in (scheme.lower() == "bearer" and bearer, x_api_key) if key]:
        return offered
    raise UnauthenticatedError('an API key is required, as "Authorization: Bearer KEY" or "x-api-key: KEY"')


def _is_among(offered: list[bytes], known: list[bytes]) -> bool:
    return bool(sum(hmac.compare_digest(key, digest) for key in offered for digest in known))


def _digest(key: str) -> bytes:
    """Of one length for every key, so that the time of a comparison tells nothing."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


class Tls(NamedTuple):
    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def load_tls(security: SecurityConfig) -> Tls | None:
    if not security.tls_cert and not security.tls_key:
        return None
    if not security.tls_cert or not security.tls_key:
        raise ConfigError("security.tls_cert and security.tls_key must be set together")
    chain_path, key_path = Path(security.tls_cert).expanduser(), Path(security.tls_key).expanduser()
    chain, key = _read_pem(chain_path, "security.tls_cert"), _read_pem(key_path, "security.tls_key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(chain_path, key_path, _refuse_password)
    except ssl.SSLError as error:
        problem = f"are not a PEM certificate and its key ({error.reason or error})"
        raise ConfigError(f"security.tls_cert and security.tls_key {problem}") from error
    return Tls(context, grpc.ssl_server_credentials([(key, chain)]))


def _read_pem(path: Path, setting: str) -> bytes:
    try:
        return path.read_bytes().removeprefix(BOM_UTF8)
    except OSError as error:
        raise ConfigError(f"{setting}: cannot read {path}: {error.strerror}") from error


def _refuse_password() -> NoReturn:
    raise ConfigError("security.tls_key: is encrypted, and must not be")


def check_exposure(address: str, security: SecurityConfig, keys: ApiKeys) -> None:
    """`address` is what router.host resolves to."""
    if security.allow_insecure or ipaddress.ip_address(address).is_loopback:
        return
    guards = {f"API keys ({KEYS_VARIABLE})": keys.required, "TLS (security.tls_cert, tls_key)": security.tls_cert}
    if missing := [guard for guard, present in guards.items() if not present]:
        raise ConfigError(
            f"router.host: listening on {address} needs {' and '.join(missing)}; "
            "set security.allow_insecure to do without"
        )
