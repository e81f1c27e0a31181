"""Loads a user's class from its `package.module:Class` name."""

import os
import pkgutil
import sys
from typing import Any


def load_class(name: str, method: str) -> Any:
    """Raise ValueError unless the class can be built without arguments and has the method."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A console script does not look there by itself.
    try:
        cls = pkgutil.resolve_name(name)
        instance = cls()
    except Exception as error:
        raise ValueError(f"cannot load {name}: {type(error).__name__}: {error}") from error
    if not callable(getattr(instance, method, None)):
        raise ValueError(f"{name} has no method {method}()")
    return cls
