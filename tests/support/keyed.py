"""A deployment whose engine has an API key."""

import json
from types import MappingProxyType

from tests.support.serve import Served
from tests.support.sglang_api import ask

KEY = "sk-of-the-team"


class ServedWithKey(Served):
    headers = MappingProxyType({**Served.headers, "Authorization": f"Bearer {KEY}"})


def open_routes(address):
    """Returns those of the routes in the engine's OpenAPI description that answer a client without the key."""
    paths = json.loads(ask(address, "/openapi.json", key=KEY)[1])["paths"]
    assert len(paths) > 10
    routes = [(path, method.upper()) for path, methods in paths.items() for method in methods]
    return {path for path, method in routes if ask(address, path, method=method)[0] != 401}
