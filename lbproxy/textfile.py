"""Reads the text files that people keep, however their editor saved them."""

import codecs
from pathlib import Path


def encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    """Return the text with `\\n` line ends. Raises OSError, or ValueError if it is not text."""
    data = path.read_bytes()
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8-sig":
            raise ValueError(f"{path} is not text; save it as UTF-8") from None
        text = data.decode("cp1252", "replace")  # What older Windows editors save.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
