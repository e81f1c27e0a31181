"""The `lbproxy` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from lbproxy import __version__
from lbproxy.settings import SettingsError

_COMMANDS = {
    "serve": ("serve", "run the proxy"),
    "demo": ("tools.demo.command", "try it out, with simulated backends and a little traffic"),
    "check": ("tools.check.command", "validate the settings, probe each backend and give advice"),
    "simulate": ("tools.simulate.command", "compare strategies and settings offline"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lbproxy", description="A prefix-aware, load-bounded reverse proxy for vLLM."
    )
    parser.add_argument("--version", action="version", version=f"lbproxy {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    argv = sys.argv[1:] if argv is None else argv
    for name, (module_name, summary) in _COMMANDS.items():
        # Abbreviations would become part of the interface, and break when a flag is added.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # The proxy need not load the simulator.
            module = importlib.import_module(f"lbproxy.{module_name}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return int(module.run(args))
    except SettingsError as error:
        print(*error.faults, sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
