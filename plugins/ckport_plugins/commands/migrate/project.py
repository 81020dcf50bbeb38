"""What every job of a run shares: the manifest's directory, the plugins, and the names that the lock gives to files."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from ckport import Conversion, Error, Location, Registry
from ckport.text import without_credentials

from ...messages import failing_at
from .fingerprints import Fingerprints
from .manifest import Choice, MapFile, Migration, as_key, with_slashes


class Project:
    """Sent to another process, it arrives there once, and loads its plugins once."""

    def __init__(self, root: str, plugins: Iterable[tuple[str, bytes]], maps: tuple[MapFile, ...], run: bytes) -> None:
        self.root, self._plugins, self._maps, self._run = root, tuple(plugins), maps, run
        self.fingerprints = Fingerprints()
        #: The name of each plugin file, by the origin that the registry gives its entries.
        self.origins: dict[str, str] = {}

    @classmethod
    def at(cls, root: str, plugins: Iterable[str], maps: tuple[MapFile, ...], installed: Registry) -> Project:
        sources = {}
        for path in (os.path.abspath(os.path.join(root, os.path.expanduser(plugin))) for plugin in plugins):
            with failing_at(path, "load the plugin"):
                sources[Path(os.path.relpath(path, root)).as_posix()] = Path(path).read_bytes()
        project = cls(root, sources.items(), maps, os.urandom(8))
        if not sources and not maps:
            project.registry = installed
        return project

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.root, self._plugins, self._maps, self._run)

    @cached_property
    def registry(self) -> Registry:
        for name, source in self._plugins:
            path = Path(os.path.normpath(os.path.join(self.root, name)))
            if not path.is_file() or path.read_bytes() != source:  # a worker that does not share the client's disk
                path = Path(tempfile.mkdtemp(prefix="ckport-"), path.name)
                path.write_bytes(source)
            self.origins[str(path)] = name
        # `--check` writes nothing, not even a __pycache__.
        habit, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            registry = Registry(self.origins)
        finally:
            sys.dont_write_bytecode = habit
        for number, each in enumerate(self._maps, 1):
            file = os.path.expanduser(self.resolve(each.file))
            registry.add_map(f"manifest-{number}", file, naming=each.naming, architectures=each.architectures)
        return registry

    @cached_property
    def plugin_digests(self) -> dict[str, str]:
        """They ignore line ends, which git changes from one system to the next."""
        return {name: hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest() for name, source in self._plugins}

    def digests_of(self, origins: Iterable[str]) -> dict[str, str]:
        """Of those plugins among the registry's origins that are local files."""
        names = {self.origins[origin] for origin in origins if origin in self.origins}
        return {name: self.plugin_digests[name] for name in sorted(names)}

    def resolve(self, text: str) -> str:
        """A name in the manifest, which may have Windows separators, as a path or URL."""
        text = with_slashes(text)
        return text if "://" in text or os.path.expanduser(text) != text else os.path.join(self.root, text)

    def locate(self, text: str, options: Mapping[str, Any] | None = None) -> Location:
        if "://" in text:
            return Location(text, options, registry=self.registry)
        return Location(text if os.path.expanduser(text) != text else os.path.join(self.root, text))

    def conversion(
        self,
        migration: Migration,
        src: Location,
        dst: Location | None = None,
        *,
        step: Choice = None,
        as_step: bool = False,
    ) -> Conversion:
        """It never falls back to an older step."""
        return Conversion(
            src,
            dst,
            transforms=migration.transforms,
            src_format=migration.src_format,
            dst_format=migration.dst_format,
            step=step,
            like=migration.like,
            registry=self.registry,
            as_step=as_step,
            fall_back=False,
            resolve=self.resolve,
            spelling=as_key,
        )

    def name(self, place: Location) -> str:
        """A name that is the same under any clone path, and has no credentials."""
        if not place.store.is_local:
            return place.store.url(place.path)
        shown, inside = str(place).replace(os.sep, "/"), Path(self.root).as_posix().rstrip("/") + "/"
        if place.path.startswith(inside):
            return place.path[len(inside) :]
        if shown.startswith("~"):
            return shown
        if shown.startswith(inside) or not os.path.isabs(shown) or place.path + "/" == inside:
            return Path(os.path.relpath(place.path, self.root)).as_posix()
        return place.path

    def find(self, name: str, near: Iterable[Location]) -> Location | None:
        """The place that `name` gave. A URL is reached through the closest of `near`, whose credentials it shares."""
        if "://" not in name:
            return self.locate(name)
        found = []
        for place in near:
            while not place.store.is_local:
                above = self.name(place).rstrip("/")
                if name == above or name.startswith(f"{above}/"):
                    found.append((len(above), place / name[len(above) + 1 :] if name != above else place))
                    break
                if not place.path.strip("/"):
                    break
                place = place.parent
        return Location(max(found, key=lambda each: each[0])[1]) if found else None

    def tidy(self, text: object) -> str:
        """A message with paths as the manifest has them, and without credentials."""
        inside = os.path.join(self.root, "")
        return without_credentials(str(text).replace(inside, "") if len(inside) > 1 else str(text))

    def require_root(self) -> None:
        if not os.path.isdir(self.root):
            raise Error(
                f"a worker cannot see {self.root}", remedy="Share that directory with the workers, or use URLs."
            )


@lru_cache(maxsize=4)
def _arrived(root: str, plugins: tuple[tuple[str, bytes], ...], maps: tuple[MapFile, ...], run: bytes) -> Project:
    return Project(root, plugins, maps, run)
