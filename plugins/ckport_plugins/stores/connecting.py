"""Finding the fsspec file system for a scheme that has no store of its own."""

import re
from typing import Any, NamedTuple

from ckport import Error, Registry
from ckport.text import suggest


class Reached(NamedTuple):
    fs: Any
    origin: str  # the URL of the path `root`
    root: str
    path: str


def reach(scheme: str, rest: str, options: dict[str, Any], registry: Registry) -> Reached:
    """`NAME+SCHEME://` goes through the plugin file system NAME."""
    import fsspec

    if "::" in scheme:  # fsspec's chains, such as simplecache::s3://
        fs, path = fsspec.core.url_to_fs(f"{scheme}://{rest}", **options)
        return Reached(fs, f"{scheme}://", "", path)
    name, plus, inner = scheme.partition("+")
    if plus and name in registry.filesystems:
        entry = registry.filesystems[name]
        entry.require()
        return Reached(entry.load()(scheme=inner, **options), f"{scheme}://", "", rest)
    if scheme not in fsspec.registry and scheme not in fsspec.available_protocols():
        return Reached(_plugin_for(scheme, options, registry), f"{scheme}://", "", rest)

    # Only the authority is parsed as a URL, so that `?`, `#` and `::` in a name stay what they are.
    authority, slash, tail = rest.partition("/")
    kind, sample = fsspec.get_filesystem_class(scheme), f"{scheme}://{authority}/_"
    fs = kind(**{**kind._get_kwargs_from_urls(sample), **options})  # noqa: SLF001  (fsspec's hooks have such names)
    root = kind._strip_protocol(sample).removesuffix("_")  # noqa: SLF001
    origin = f"{scheme}://{re.sub('^[^:]*:.*@', '', authority)}/"
    return Reached(fs, origin, root, root + tail if slash else root.rstrip("/"))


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
    known = dict.fromkeys(["file", *(name for name in registry.stores if name != "*"), *fsspec.available_protocols()])
    raise Error("no file system knows this scheme", reasons, remedy=suggest(scheme, known))
