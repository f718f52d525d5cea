"""Put the JSON list on standard input through vLLM's parser, which exits with 2 if it refuses. Starts nothing."""

import json
import sys


def main() -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    parser.parse_args(["serve", "model", *json.load(sys.stdin)])


if __name__ == "__main__":
    main()
