"""The server's TLS certificate, kept as bytes so that a later worker needs no files."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self


class Identity(NamedTuple):
    """A certificate chain and its private key, in PEM."""

    chain: bytes
    key: bytes

    @classmethod
    def read(cls, chain_file: Path, key_file: Path | None) -> Self:
        """Raises OSError unless the key fits the chain."""
        chain = chain_file.read_bytes()
        identity = cls(chain, key_file.read_bytes() if key_file else chain)
        identity.context()
        return identity

    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        with _as_file(self.chain) as chain, _as_file(self.key) as key:
            context.load_cert_chain(chain, key, password="")
        return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads keys only from a path, and a container may have no folder to write to."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            os.set_blocking(writing, False)  # Too much for the pipe is then an OSError.
            pipe.write(content)
        yield f"/dev/fd/{reading}"
