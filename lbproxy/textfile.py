"""Reads the text files that people keep."""

import json
from pathlib import Path

REWRITE_SECONDS = 0.1  # A file that is rewritten in place is empty or cut short for a moment.


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes())


def decode_text(data: bytes) -> str:
    """Return UTF-8 or UTF-16 text with `\\n` line ends. A stray byte becomes U+FFFD."""
    text = data.decode(json.detect_encoding(data), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
