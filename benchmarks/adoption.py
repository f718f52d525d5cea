"""What a takeover on SGLang spends on the host's CPU to put a million kept tokens back into the prefix cache."""

import json

from benchmarks.harness import device_config, publish
from tests.support.scripts import lines_of


def main() -> None:
    config = device_config("sglang", "cpu")
    *_, last_line = lines_of(config["python"], "benchmarks.in_engine.adoption", MODEL=config["model"])
    publish("adoption", json.loads(last_line))


if __name__ == "__main__":
    main()
