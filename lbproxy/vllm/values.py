"""Reads single values of a request: flags as vLLM takes them, and names that are safe to keep."""

_MAX_NAME_CHARS = 1024

# As pydantic reads them, which is what vLLM uses.
_FLAGS: dict[object, bool] = {
    **dict.fromkeys((1, "1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys((0, "0", "false", "f", "no", "n", "off"), False),
}


def as_flag(value: object) -> bool | None:
    """None for a value that vLLM would refuse as a flag."""
    if isinstance(value, str):
        return _FLAGS.get(value.lower())
    return _FLAGS.get(value) if isinstance(value, (int, float)) else None


def is_true(value: object) -> bool:
    return as_flag(value) is True


def clean_name(name: str) -> str:
    """A model's name or an id. Logs and messages take neither megabytes nor lone surrogates."""
    name = name[:_MAX_NAME_CHARS]
    return name if name.isascii() else name.encode(errors="replace").decode()
