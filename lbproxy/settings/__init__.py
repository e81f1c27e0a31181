"""What an operator can set (`schema`), how values are spelt, and where they come from."""

from lbproxy.settings.loading import load_settings
from lbproxy.settings.schema import Settings, SettingsError

__all__ = ["Settings", "SettingsError", "load_settings"]
