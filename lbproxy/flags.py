"""A flag for every setting."""

import argparse
import logging

from lbproxy.app import prepare_process
from lbproxy.settings import Settings, load_settings
from lbproxy.settings.schema import SECRETS

_PREFIX = "setting_"


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "settings", "Each is also a variable, in the environment or .env: --port is LBPROXY_PORT."
    )
    for name, field in Settings.model_fields.items():
        meaning = f"{field.description} Default: {field.title}.".replace("`", "").replace("%", "%%")
        flag, dest = "--" + name.replace("_", "-"), _PREFIX + name
        if name == "backends":
            group.add_argument(
                flag, dest=dest, metavar="URL", action="extend", nargs="+", help=meaning
            )
        elif field.annotation is bool:
            group.add_argument(
                flag, dest=dest, metavar="BOOL", nargs="?", const="true", help=meaning
            )
        else:
            group.add_argument(flag, dest=dest, metavar="VALUE", help=meaning)
        if name in SECRETS:
            in_file = f"Reads {flag} from a file."
            group.add_argument(f"{flag}-file", dest=f"{dest}_file", metavar="FILE", help=in_file)


def start_with_settings(args: argparse.Namespace, *, needs_backends: bool = True) -> Settings:
    """Load the settings, and set up logging and the process by them."""
    flags = {
        name.removeprefix(_PREFIX): " ".join(value) if isinstance(value, list) else value
        for name, value in vars(args).items()
        if name.startswith(_PREFIX) and value is not None
    }
    settings, warnings = load_settings(flags, needs_backends=needs_backends)
    prepare_process(settings)
    for warning in warnings:
        logging.getLogger(__name__).warning("%s", warning)
    return settings
