"""Run in vLLM's environment: parses each command line on standard input, and prints what vLLM made of them."""

import json
import sys

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
parsed = [parser.parse_args(argv) for argv in json.load(sys.stdin)]
for args in parsed:
    serve.validate(args)
print(
    json.dumps(
        [vars(args) for args in parsed],
        default=lambda value: getattr(value, "__dict__", None) or str(value),
        skipkeys=True,
    )
)
