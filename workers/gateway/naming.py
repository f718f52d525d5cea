"""Find the model that a request's body names. Parsing the JSON would take many times its size."""

import asyncio
import json
import re
from typing import NamedTuple

MAX_NAME_BYTES = 8 << 10

# Inside a string every quote has a backslash, so this matches only keys.
_IN_JSON = re.compile(rb'"model"\s*:\s*("(?:[^"\\]|\\.){0,%d}+")' % MAX_NAME_BYTES, re.DOTALL)
_IN_FORM = re.compile(rb'; *name="?model"?\r\n(?:[^\r]+\r\n){0,8}\r\n([^\r]{0,%d})\r\n--' % MAX_NAME_BYTES)
_STRING_OR_BRACE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)
_DEPTH_CHANGES = {ord("{"): 1, ord("}"): -1}


class Named(NamedTuple):
    name: str
    start: int  # where it is spelled in the body
    end: int
    is_json: bool

    def spelling_of(self, name: str) -> bytes:
        return (json.dumps(name) if self.is_json else name).encode()


async def find_model(body: bytearray, content_type: str, is_whole: bool) -> Named | None:
    if content_type == "multipart/form-data":
        field = _IN_FORM.search(body)
        return Named(field[1].decode(errors="replace"), *field.span(1), is_json=False) if field else None
    key = _IN_JSON.search(body)
    if key and (not is_whole or _IN_JSON.search(body, key.end())):  # one may be a tool's argument
        key = await find_outermost(_IN_JSON, body)
    try:
        return Named(json.loads(key[1]), *key.span(1), is_json=True) if key else None
    except ValueError:
        return None


async def find_outermost(key: re.Pattern[bytes], body: bytearray) -> re.Match[bytes] | None:
    """Returns the first match that begins at one of the outermost keys."""
    depth = 0
    for count, token in enumerate(_STRING_OR_BRACE.finditer(body)):
        depth += _DEPTH_CHANGES.get(body[token.start()], 0)
        if depth == 1 and (match := key.match(body, token.start())):
            return match
        if count % 1000 == 999:
            await asyncio.sleep(0)
    return None
