"""Read and check the gateway's file of keys and its certificate. No message here shows a key."""

import re
from collections.abc import Iterator
from pathlib import Path

from tidegate.controller.config.credentials import MAX_TOKEN_CHARS, read_key_and_certificate
from tidegate.controller.config.documents import parse_document, read_text
from tidegate.controller.config.schema import Gateway, Tls, locate
from tidegate.controller.errors import Refusal

KEYS_SETTING = "gateway.api_keys_file"
TLS_SETTING = "gateway.tls"
LOG_SETTING = "gateway.request_log"
_FORM = "write one `NAME: KEY` on each line"
_PLAIN_NAME = re.compile(r"[\w.@ -]{1,24}")  # any other may be a key that has slipped into a name's place


def access_problems(gateway: Gateway, folder: Path) -> Iterator[str]:
    if not gateway.enabled:
        settings = {KEYS_SETTING: gateway.api_keys_file, TLS_SETTING: gateway.tls, LOG_SETTING: gateway.request_log}
        for setting, value in settings.items():
            if value is not None:
                yield f"{setting} needs the gateway, and gateway.enabled is false"
        return
    if gateway.api_keys_file is not None:
        path = locate(gateway.api_keys_file, folder)
        try:
            if read_keys(path) is None:
                yield f"{KEYS_SETTING}: {path} is empty; {_FORM}, or `{{}}` for no keys yet"
        except Refusal as refusal:
            yield from refusal.problems
    if gateway.tls is not None:
        try:
            read_certificate(gateway.tls, folder)
        except Refusal as refusal:
            yield from refusal.problems


def read_keys(path: Path) -> dict[str, str] | None:
    """Returns the keys by their names, or None for a file that has only blank lines and comments."""
    try:
        text = read_text(path)
    except Refusal as refusal:
        raise Refusal(f"{KEYS_SETTING}: {refusal}") from None
    try:
        document = parse_document(text, "")
    except Refusal as refusal:  # the parser's words may quote a key
        lines = re.search(r"\blines? \d+( and \d+)?", str(refusal))
        fault = "a name stands twice" if "duplicate key" in str(refusal) else "it is not valid YAML"
        place = f"{path}, {lines[0]}" if lines else path
        raise Refusal(f"{KEYS_SETTING}: {place}: {fault}; {_FORM}, with quotes around a key that has signs") from None
    if document is None:
        return None
    if not isinstance(document, dict):
        raise Refusal(f"{KEYS_SETTING}: {path} is not a map from names to keys; {_FORM}")
    for number, (name, key) in enumerate(document.items(), 1):
        if fault := _fault_of(key):
            owner = shown_name(name, number)
            raise Refusal(f"{KEYS_SETTING}: {path}: the key of {owner} {fault}")
    return {name: key.strip() for name, key in document.items()}


def shown_name(name: str, number: int) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else f"entry {number}"


def read_certificate(tls: Tls, folder: Path) -> str:
    """Returns the certificate chain and its key as one PEM text."""
    key, certificate = read_key_and_certificate(tls, folder, TLS_SETTING)
    return "\n".join(part.decode("utf-8-sig", "ignore") for part in (certificate, key))


def _fault_of(key: object) -> str:
    if key is None or (isinstance(key, str) and not key.strip()):
        return "is empty"
    if not isinstance(key, str) or not re.fullmatch(rf"[!-~]{{1,{MAX_TOKEN_CHARS}}}", key.strip()):
        return f"is not one word of up to {MAX_TOKEN_CHARS} ASCII characters"
    if "${" in key:
        return "names a variable, and this file takes only the keys themselves"
    return ""
