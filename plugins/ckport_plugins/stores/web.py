"""Reading over HTTP.

fsspec keeps the session and takes the options. The requests are made here, because its own report a 403 or a 503 as
a missing file, and hold the whole file in memory for each range that a server does not honour.
"""

from __future__ import annotations

import html
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from ckport import Data, Registry, Stat

from .client import Client
from .filesystem import RemoteStore

_CHUNK = 1 << 19
_LINK = re.compile(r"""href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)
_MOST_REDIRECTS = 10
_PATIENCE = 60  # seconds of silence from a server


class WebStore(RemoteStore):
    """One server. The login and the query of the first URL go with every request, and into no message."""

    def __init__(self, url: str, options: dict[str, Any], client: Client) -> None:
        import aiohttp
        import fsspec

        parts = urlsplit(url)
        timeout = aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE)  # the default limits the total
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True, **options.get("client_kwargs", {})}
        origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/"
        super().__init__(fsspec.filesystem(parts.scheme, **options), client, origin, "/", read_only=True)
        # For a host that this one redirects to: how to reach the network, and nothing that could be a credential.
        reach = {key: value for key, value in options.items() if key in ("proxy", "ssl")}
        self._elsewhere = fsspec.filesystem(
            parts.scheme, client_kwargs={"timeout": timeout, "trust_env": True}, **reach
        )
        self.start = unquote(parts.path).rstrip("/")
        self._parts = parts
        self._directories = {self.start} if parts.path.endswith("/") else set()
        self._files: set[str] = set()
        self._downloads: dict[str, tuple[Data, str]] = {}
        self._downloading = threading.Lock()

    @classmethod
    def _reach(
        cls, scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry
    ) -> tuple[RemoteStore, str]:
        web = cls(f"{scheme}://{rest}", options, client)
        return web, web.start

    def stat(self, path: str) -> Stat | None:
        if path in self._directories:
            return Stat(True, 0, "")
        stat = self.call("read", path, lambda: self._ask(path))
        if stat is not None and not stat.is_dir:
            self._files.add(path)
            while path := path.rpartition("/")[0]:
                self._directories.add(path)
        return stat

    def list(self, path: str) -> dict[str, bool]:
        """The links on the server's index page, if it has one, and the files that are known to be there."""
        if path in self._files:
            return {}
        names = {file.rpartition("/")[2]: False for file in self._files if file.rpartition("/")[0] == path}
        for link in _LINK.findall(self.call("list", path, lambda: self._index(path))):
            target = urlsplit(urljoin(self._origin + quote(f"{path}/".lstrip("/")), html.unescape(link[0] or link[1])))
            directory, _, name = unquote(target.path).rstrip("/").rpartition("/")
            is_on_this_server = f"{target.scheme}://{target.netloc}/" == self._origin
            if is_on_this_server and directory == path and name not in ("", ".", ".."):
                names[name] = target.path.endswith("/")
        self._directories.update(f"{path}/{name}" for name, is_dir in names.items() if is_dir)
        return names

    def _ask(self, path: str) -> Stat | None:
        # Not HEAD, which a signed URL does not allow.
        with self._get(path, Range="bytes=0-0") as answer:
            if answer.status in (404, 410) or (answer.status == 403 and path != self.start):
                return None  # a bucket that may not be listed answers 403 for what it lacks
            if answer.status == 416:
                return Stat(False, 0, "")
            _check(answer)
            if answer.url.path.rstrip("/") == path != answer.url.path:
                return Stat(True, 0, "")
            headers, version = answer.headers, _version(answer)
            if answer.status == 206:
                size = headers.get("Content-Range", "").rpartition("/")[2]
                self._read(answer, 1)  # so that the connection can be used again
            else:
                size = headers.get("Content-Length", "")
        return Stat(False, int(size) if size.isdigit() else self._download(path)[0].size, version, _has_etag(answer))

    def _fetch(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        if path not in self._downloads:
            with self._get(path, Range=f"bytes={start}-{stop - 1}") as answer:
                _check(answer)
                if answer.status == 206 and answer.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    return self._read(answer, stop - start), _version(answer)
        whole, version = self._download(path)
        return whole.read(min(start, whole.size), min(stop, whole.size)), version

    def _download(self, path: str) -> tuple[Data, str]:
        """The whole file in a temporary one, fetched once, for a server that has no ranges."""
        with self._downloading:
            if path not in self._downloads:
                with self._get(path) as answer:
                    _check(answer)
                    self._downloads[path] = Data.spool(iter(lambda: self._read(answer, _CHUNK), b"")), _version(answer)
            return self._downloads[path]

    def _index(self, path: str) -> str:
        with self._get(f"{path}/") as answer:
            if 400 <= answer.status < 429:
                return ""
            _check(answer)
            return self._read(answer, 1 << 24).decode(errors="replace") if answer.content_type == "text/html" else ""

    @contextmanager
    def _get(self, path: str, **headers: str) -> Iterator[Any]:
        from fsspec.asyn import sync
        from yarl import URL

        # The first URL goes as it was typed, since a signature covers its spelling.
        spelt = quote(self._parts.path, "/%:@!$&'()*+,;=") if path == self.start else quote(path)
        query = quote(self._parts.query, "/%:@!$&'()*+,;=?")
        url = URL(self._parts._replace(path=spelt, query=query, fragment="").geturl(), encoded=True)
        answer = sync(self.fs.loop, self._follow, url, {"Accept-Encoding": "identity", **headers})
        try:
            yield answer
        finally:
            self.fs.loop.call_soon_threadsafe(answer.release)

    async def _follow(self, url: Any, headers: dict[str, str]) -> Any:
        """The answer at the end of any redirects. aiohttp's own would take the options' headers to another host."""
        from yarl import URL

        home = url
        for _ in range(_MOST_REDIRECTS):
            is_upgrade = (home.scheme, url.scheme) == ("http", "https") and url.is_default_port()
            is_home = url.host == home.host and (is_upgrade or (url.scheme, url.port) == (home.scheme, home.port))
            fs = self.fs if is_home else self._elsewhere
            fields = {"auto_decompress": False, **fs.kwargs, "allow_redirects": False}
            fields["headers"] = {**fields.get("headers", {}), **headers}
            answer = await (await fs.set_session()).get(url, **fields)
            if answer.status not in (301, 302, 303, 307, 308) or "Location" not in answer.headers:
                return answer
            answer.release()
            url = url.join(URL(quote(answer.headers["Location"], "/%:@!$&'()*+,;=?#[]"), encoded=True))
        raise OSError("the server redirects in a loop")

    def _read(self, answer: Any, most: int) -> bytes:
        from fsspec.asyn import sync

        async def read() -> bytes:
            taken = bytearray()
            while len(taken) < most and (chunk := await answer.content.read(most - len(taken))):
                taken += chunk
            return bytes(taken)

        return bytes(sync(self.fs.loop, read))


def _version(answer: Any) -> str:
    tag: str = answer.headers.get("ETag", "")
    return tag.strip('"') if _has_etag(answer) else tag or answer.headers.get("Last-Modified", "")


def _has_etag(answer: Any) -> bool:
    """A weak one, which starts with W/, says nothing of the bytes."""
    return bool(answer.headers.get("ETag", "").startswith('"'))


def _check(answer: Any) -> None:
    if answer.status >= 400:
        error = OSError(f"the server answered {answer.status} {answer.reason}")
        error.status = answer.status  # type: ignore[attr-defined]
        raise error
