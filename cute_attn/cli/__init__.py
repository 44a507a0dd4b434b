"""`python -m cute_attn [check | bench | profile | info]`."""

import argparse
import sys
from collections.abc import Sequence

from cute_attn.cli import bench, check, info, profile
from cute_attn.cli.console import CommandError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m cute_attn")
    commands = parser.add_subparsers(title="commands (default: check)")
    for module in (check, bench, profile, info):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words.insert(0, "check")
    options = parser.parse_args(words)
    try:
        return int(options.run(options))
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
