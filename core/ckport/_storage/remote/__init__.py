"""URLs as stores. Nothing here imports fsspec until a URL is used."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib import util
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from ..._errors import Error, suggest
from .client import Client
from .store import ObjectStore, RemoteStore

if TYPE_CHECKING:
    from ..._plugins.registry import Registry
    from ..store import Store

#: The module that a scheme needs, and the extra that installs it.
_NEEDS = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gs"),
    "gcs": ("gcsfs", "gs"),
    "hf": ("huggingface_hub", "hf"),
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
}
_BUCKETS = ("s3", "s3a", "gs", "gcs")


def connect(url: str, options: Mapping[str, Any], registry: Registry) -> tuple[Store, str]:
    """The store and the path of a URL. `NAME+SCHEME://` goes through the plugin file system NAME."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme in _NEEDS and util.find_spec(_NEEDS[scheme][0]) is None:
        module, extra = _NEEDS[scheme]
        raise Error(f"{scheme}:// needs {module}: pip install 'ckport[{extra}]'")
    client = Client(url, options)
    return client.once("reach", f"{scheme}://", lambda: _connect(scheme, rest, dict(options), client, registry))


def _connect(scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry) -> tuple[Store, str]:
    import fsspec

    if scheme in ("http", "https"):
        from .web import WebStore

        web = WebStore(f"{scheme}://{rest}", options, client)
        return web, web.start
    rest = rest.rstrip("/")
    if "::" in scheme:  # fsspec's chains, such as simplecache::s3://
        fs, path = fsspec.core.url_to_fs(f"{scheme}://{rest}", **options)
        return RemoteStore(fs, client, f"{scheme}://"), path
    name, plus, inner = scheme.partition("+")
    if plus and name in registry.filesystems:
        entry = registry.filesystems[name]
        entry.require()
        return RemoteStore(entry.load()(scheme=inner, **options), client, f"{scheme}://"), rest
    if scheme not in fsspec.registry and scheme not in fsspec.available_protocols():
        return RemoteStore(_plugin_for(scheme, options, registry), client, f"{scheme}://"), rest
    if scheme in _BUCKETS:
        return _bucket(scheme, rest, options, client)
    if scheme == "hf":  # it cannot work without its cache of listings, so each use starts with an empty one
        fs = fsspec.filesystem(scheme, **{**options, "skip_instance_cache": True})
        return ObjectStore(fs, client, "hf://", read_only=True), rest
    if scheme == "memory":
        return ObjectStore(fsspec.filesystem(scheme), client, "memory://", "/"), f"/{rest.lstrip('/')}"

    # Only the authority is parsed as a URL, so that `?`, `#` and `::` in a name stay what they are.
    authority, slash, tail = rest.partition("/")
    kind, sample = fsspec.get_filesystem_class(scheme), f"{scheme}://{authority}/_"
    fs = kind(**{**kind._get_kwargs_from_urls(sample), **options})
    root = kind._strip_protocol(sample).removesuffix("_")
    origin = f"{scheme}://{re.sub('^[^:]*:.*@', '', authority)}/"
    return RemoteStore(fs, client, origin, root), root + tail if slash else root.rstrip("/")


def _bucket(scheme: str, rest: str, options: dict[str, Any], client: Client) -> tuple[Store, str]:
    import fsspec

    options["use_listings_cache"] = False
    login = re.match(r"([^/:@]+):([^@]*)@", rest)
    path = rest[login.end() :] if login else rest
    if not scheme.startswith("s3"):
        return ObjectStore(fsspec.filesystem(scheme, **options), client, f"{scheme}://"), path
    from .s3 import S3Store

    if login:
        options = {"key": unquote(login[1]), "secret": unquote(login[2]), **options}
    return S3Store(options, client), path


def _plugin_for(scheme: str, options: dict[str, Any], registry: Registry) -> Any:
    """The first plugin file system that accepts a scheme which fsspec does not know."""
    import fsspec

    reasons = []
    for entry in registry.filesystems.values():
        try:
            entry.require()
            return entry.load()(scheme=scheme, **options)
        except Error as error:
            reasons.append(error.message)
    known = ["file", "memory", *_NEEDS, *fsspec.available_protocols()]
    raise Error(f"no file system knows this scheme. {suggest(scheme, dict.fromkeys(known))}", reasons)
