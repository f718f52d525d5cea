"""Who may use the admin API: the token and the certificate, read and checked before anything starts."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from tidegate.controller.config.documents import read_file
from tidegate.controller.config.schema import Admin, Tls, locate
from tidegate.controller.config.units import is_loopback
from tidegate.controller.errors import Refusal
from tidegate.workers.spec import ADMIN_TOKEN_VARIABLE

MIN_TOKEN_CHARS = 16
MAX_TOKEN_CHARS = 1024


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    key_and_certificate: tuple[bytes, bytes] | None = field(default=None, repr=False)
    exposed: bool = False  # off loopback, with no TLS


def read_credentials(admin: Admin, base: Path) -> Credentials:
    token = read_token(locate(admin.token_file, base) if admin.token_file else None, "admin.token_file")
    if token is None and not is_loopback(admin.listen.host):
        raise Refusal(
            f"admin.listen: {admin.listen} is not on loopback, so it needs a token; set admin.token_file or "
            f"{ADMIN_TOKEN_VARIABLE}"
        )
    if token is not None and len(token) < MIN_TOKEN_CHARS:
        raise Refusal(f"admin: the token must have at least {MIN_TOKEN_CHARS} characters; try `openssl rand -hex 32`")
    if admin.tls is None:
        return Credentials(token, exposed=not is_loopback(admin.listen.host))
    return Credentials(token, read_key_and_certificate(admin.tls, base, "admin.tls"))


def read_key_and_certificate(tls: Tls, base: Path, setting: str) -> tuple[bytes, bytes]:
    """Refuses a pair that does not load, of which a server would say only that it cannot listen."""
    key, certificate = locate(tls.key_file, base), locate(tls.cert_file, base)
    pair = read_file(key, f"{setting}.key_file"), read_file(certificate, f"{setting}.cert_file")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise Refusal(f"{setting}: these are not a PEM certificate and its unencrypted key: {error}") from None
    return pair


def read_token(path: Path | None, setting: str) -> str | None:
    """Read the token from the file, or else from the environment."""
    text = read_file(path, setting).decode("utf-8-sig", "replace") if path else os.environ.get(ADMIN_TOKEN_VARIABLE)
    if path is None and not text:
        return None
    token = (text or "").strip()
    if not re.fullmatch(rf"[!-~]{{1,{MAX_TOKEN_CHARS}}}", token):
        source = setting if path else ADMIN_TOKEN_VARIABLE
        raise Refusal(f"{source}: a token is one word of up to {MAX_TOKEN_CHARS} ASCII characters")
    return token
