"""How to reach a backend."""

import msgspec


class Endpoint(msgspec.Struct, frozen=True, gc=False, array_like=True, cache_hash=True):
    """A server's address, and the data-parallel rank on it, if any."""

    host: str
    port: int
    tls: bool = False
    prefix: str = ""
    """A path that goes before each request's path."""
    server_name: str | None = None
    """The name for the Host header and the certificate, if `host` was resolved from it."""
    rank: int | None = None

    @property
    def url(self) -> str:
        scheme = "https" if self.tls else "http"
        return f"{scheme}://{self._authority(self.host)}{self.prefix}"

    @property
    def name(self) -> str:
        return self.url if self.rank is None else f"{self.url}#{self.rank}"

    def head_lines(self) -> bytes:
        lines = f"host: {self._authority(self.server_name or self.host)}\r\n"
        if self.rank is not None:
            lines += f"x-data-parallel-rank: {self.rank}\r\n"
        return lines.encode()

    def _authority(self, host: str) -> str:
        host = f"[{host}]" if ":" in host else host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"
