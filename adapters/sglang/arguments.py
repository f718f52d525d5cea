"""Put the JSON list on standard input through SGLang's parser, which exits with 2 if it refuses. Starts nothing."""

import argparse
import json
import sys

from tidegate.adapters.sglang import without_kernels


def main(device: str) -> None:
    if device == "cpu":
        without_kernels.install()
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()  # they may add flags
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    parser.parse_args(["--model-path=model", *json.load(sys.stdin)])


if __name__ == "__main__":
    main(sys.argv[1])
