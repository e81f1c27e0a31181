"""Reloads the files that settings came from. A bad or empty one keeps its last good content."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.settings.schema import Settings, SettingsError
from lbproxy.settings.tenants import tables_without_keys
from lbproxy.textfile import REWRITE_SECONDS, read_text

log = logging.getLogger(__name__)

Files = dict[str, Path]
"""Files that change together, by the name of their setting."""


class Reloader:
    """Polls the settings' files, and gives its listeners new settings when one has changed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.listeners: list[Callable[[Settings], None]] = []
        self.failed: dict[str, str] = {}
        """What is wrong with each file that is bad now, by its key in `Settings.files`."""
        self.warnings: list[str] = []
        """What looks like a mistake in the files that are in use."""
        tls = {name: path for name, path in settings.files.items() if name.startswith("tls_")}
        others = [{name: path} for name, path in settings.files.items() if name not in tls]
        self._groups = [*others, tls] if tls else others
        self._seen: dict[int, list[str | None]] = {}
        self._asked = asyncio.Event()

    def read_now(self) -> None:
        log.info("Reading %d files again", len(self.settings.files))
        self._seen.clear()
        self._asked.set()

    async def run(self) -> None:
        self._warn()
        while self._groups:
            self._asked.clear()
            await self._look()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), self.settings.health_interval)

    async def _look(self) -> None:
        contents = await asyncio.to_thread(lambda: [*map(_contents, self._groups)])
        if not (changed := [n for n, each in enumerate(contents) if self._seen.get(n) != each]):
            return
        await asyncio.sleep(REWRITE_SECONDS)
        for number in changed:
            files = self._groups[number]
            fresh = await asyncio.to_thread(_read, self.settings, files, contents[number])
            if await asyncio.to_thread(_contents, files) != contents[number]:
                self._asked.set()  # It is still being written.
                continue
            self._seen[number] = contents[number]
            if isinstance(fresh, str):
                log.warning("A changed file is ignored, and its last good one stays: %s", fresh)
                self.failed |= dict.fromkeys(files, fresh)
                continue
            for name in files:
                self.failed.pop(name, None)
            if fresh != self.settings:
                self.settings = fresh
                for listener in self.listeners:
                    listener(fresh)
                log.info("Reloaded %s", " and ".join(map(str, files.values())))
        self._warn()

    def _warn(self) -> None:
        settings, earlier = self.settings, set(self.warnings)
        keyed = {tenant or DEFAULT_TENANT for tenant in settings.api_keys.values()}
        self.warnings = [*tables_without_keys(settings.tenants_file or {}, keyed)] if keyed else []
        for warning in self.warnings:
            if warning not in earlier:
                log.warning("%s", warning)


def _contents(files: Files) -> list[str | None]:
    contents: list[str | None] = []
    for path in files.values():
        try:
            contents.append(read_text(path))
        except OSError:
            contents.append(None)
    return contents


def _read(settings: Settings, files: Files, contents: list[str | None]) -> Settings | str:
    """Return the settings with these files as they are now, or what is wrong with them."""
    try:
        fresh = settings.reread(files)
    except SettingsError as error:
        return f"{' and '.join(map(str, files.values()))}: {'; '.join(error.faults)}"
    for path, text in zip(files.values(), contents, strict=True):
        # An empty tenants file is valid, but would lift every limit.
        if fresh != settings and not re.search(r"(?m)^[ \t]*[^#\s]", text or ""):
            return f"{path} is empty"
    return fresh
