"""The `lbproxy` command."""

import argparse
import sys
from collections.abc import Sequence

from lbproxy import __version__
from lbproxy.commands import check, demo, serve, simulate
from lbproxy.settings import SettingsError

_COMMANDS = {
    "serve": (serve, "run the proxy"),
    "demo": (demo, "try it out, with simulated backends and a little traffic"),
    "check": (check, "validate the settings, probe each backend and give advice"),
    "simulate": (simulate, "compare strategies and settings offline"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lbproxy", description="A prefix-aware, load-bounded reverse proxy for vLLM."
    )
    parser.add_argument("--version", action="version", version=f"lbproxy {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        # Abbreviations would become part of the interface, and break when a flag is added.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except SettingsError as error:
        print(*error.faults, sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
