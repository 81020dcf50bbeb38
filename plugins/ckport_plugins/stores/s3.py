"""S3, where each request is made and retried on its own, down to the parts of an upload."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import IO, Any
from urllib.parse import unquote

from ckport import Error, Registry, Stat, StoreWriter

from .buckets import BucketStore
from .client import Client, status_of
from .filesystem import RemoteStore
from .objects import split_login
from .parts import PART, Background, PartWriter, at_once, chunks_of, side_by_side

_MOST_COPIED = 1 << 25  # with one request
_MOST_PARTS, _LARGEST_PART = 10_000, 5 << 30  # S3's limits
_EQUAL_PARTS, _GROWTH = 5000, 1000  # after so many, a part is this share of all before it
_CONNECTIONS = 128  # the client's pool, which must not be what limits the requests at once
_md5 = partial(hashlib.md5, usedforsecurity=False)


class S3Store(BucketStore):
    PERMISSION = "s3:ListBucket"
    CHECKSUM = "ETag"  # made of MD5s, except on some servers and with some kinds of encryption

    def __init__(self, options: dict[str, Any], client: Client, start: str) -> None:
        import fsspec

        # s3fs and botocore each retry some faults, which would multiply with the client's attempts.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": _CONNECTIONS}
        config |= options.get("config_kwargs", {})
        fs = fsspec.filesystem("s3", **{**options, "config_kwargs": config})
        fs.retries = 1
        super().__init__(fs, client, "s3://", start)

    @classmethod
    def _reach(
        cls, scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry
    ) -> tuple[RemoteStore, str]:
        login, path = split_login(rest.rstrip("/"))
        credentials = {} if login is None else {"key": unquote(login[0]), "secret": unquote(login[1])}
        return cls({**credentials, **options, "use_listings_cache": False}, client, path), path

    def request(self, method: str, path: str, *expected: type[OSError], **fields: Any) -> Any:
        where = _address(path)
        return self.call("write", path, lambda: self.fs.call_s3(method, **where, **fields), *expected)

    def stat(self, path: str) -> Stat | None:
        if "?versionId=" in path and not self.fs.version_aware:
            raise Error(
                f"in {self.url(path)}, s3fs takes ?versionId= for a version",
                remedy="Pass the storage option version_aware=true.",
            )
        return super().stat(path)

    def create(self, path: str) -> StoreWriter:
        return self.upload(path, at_once)

    def upload(self, path: str, background: Background) -> StoreWriter:
        return _Multipart(self, path, background)

    def put_if_absent(self, path: str, content: bytes) -> bool:
        def attempt() -> bool:
            try:
                self.fs.call_s3("put_object", **_address(path), Body=content, IfNoneMatch="*")
            except OSError as error:
                status = status_of(error.__cause__ or error)
                if isinstance(error, FileExistsError) or status in (409, 412):  # 409: another is creating it now
                    return False
                if status != 501:
                    raise
                if self.stat(path) is not None:  # this server has no conditional create
                    return False
                self.put(path, content)
            return True

        return self.call("write", path, attempt)

    def remove_file(self, path: str) -> None:
        # Not `rm_file`, which in some versions drops the slash that a placeholder ends in.
        with suppress(FileNotFoundError):
            self.call("remove", path, lambda: self.fs.call_s3("delete_object", **_address(path)), FileNotFoundError)

    def _ls(self, path: str, delimiter: str = "/") -> Any:
        from fsspec.asyn import sync

        if not path:
            return super()._ls(path)
        # Where it finds nothing, `ls` goes on to list the directory above, which may be huge.
        return sync(self.fs.loop, self.fs._lsdir, path, refresh=True, delimiter=delimiter)  # noqa: SLF001

    def _fetch(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        from fsspec.asyn import sync

        bucket, key, version = self.fs.split_path(path)
        fields = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **self.fs.req_kw}
        if version:
            fields["VersionId"] = version

        async def get() -> tuple[bytes, str]:
            answer = await self.fs._call_s3("get_object", **fields)  # noqa: SLF001  (fsspec's name for a coroutine)
            try:
                return await answer["Body"].read(), answer.get("ETag", "").strip('"')
            finally:
                answer["Body"].close()

        fetched: tuple[bytes, str] = sync(self.fs.loop, get)
        return fetched

    def _fetch_whole(self, path: str) -> bytes:
        return bytes(self.fs.cat_file(path, start=0))  # without a range, s3fs first asks for the size

    def _copy(self, source: str, target: str, stat: Stat) -> None:
        if stat.size <= _MOST_COPIED:
            self.request("copy_object", target, CopySource=_address(source))
            return
        upload = _Multipart(self, target, at_once)
        try:
            upload.copy(source, stat.size)
        finally:
            upload.abort()

    def _remove(self, path: str, is_dir: bool) -> None:
        side_by_side(self.remove_file, self._objects_under(path) if is_dir else [path])

    def _objects_under(self, path: str) -> Iterable[str]:
        """At any depth, with the placeholders of directories."""
        found = self.call("list", path, lambda: self._ls(path, delimiter=""))
        return [entry["name"] for entry in found]


class _Multipart(PartWriter):
    def __init__(self, store: S3Store, path: str, background: Background) -> None:
        super().__init__(background)
        self._store, self._path = store, path
        self._id: str | None = None
        self._digests: dict[int, bytes] = {}  # by the number of a part

    def part_size(self, count: int, sent: int) -> int:
        """The file's size is not known, and 10,000 parts must hold S3's 5 TiB. Some servers demand equal parts."""
        return PART if count < _EQUAL_PARTS else min(max(sent // _GROWTH, PART), _LARGEST_PART)

    def begin(self) -> None:
        self._id = self._store.request("create_multipart_upload", self._path)["UploadId"]

    def send_whole(self, content: bytes) -> None:
        self._store.put(self._path, content)
        self._store.checksums[self._path] = _md5(content).hexdigest()

    def send_part(self, number: int, body: IO[bytes]) -> dict[str, Any]:
        def attempt() -> Any:
            body.seek(0)
            return self._store.fs.call_s3("upload_part", **fields, Body=body)

        digest = _md5()
        for chunk in chunks_of(body):
            digest.update(chunk)
        self._digests[number] = digest.digest()
        fields = {**_address(self._path), "UploadId": self._id, "PartNumber": number}
        return {"PartNumber": number, "ETag": self._store.call("write", self._path, attempt)["ETag"]}

    def copy(self, source: str, size: int) -> None:
        def copy_part(start: int) -> dict[str, Any]:
            number, span = start // step + 1, f"bytes={start}-{min(start + step, size) - 1}"
            fields = {"UploadId": self._id, "PartNumber": number, "CopySource": _address(source)}
            answer = self._store.request("upload_part_copy", self._path, **fields, CopySourceRange=span)
            return {"PartNumber": number, "ETag": answer["CopyPartResult"]["ETag"]}

        self.size, step = size, max(_MOST_COPIED, -(-size // _MOST_PARTS))
        self.begin()
        self.join(side_by_side(copy_part, range(0, size, step)))

    def join(self, parts: list[Any]) -> None:
        try:
            fields = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
            self._store.request("complete_multipart_upload", self._path, FileNotFoundError, **fields)
        except FileNotFoundError:  # an attempt whose answer was lost may have completed it
            if (stat := self._store.stat(self._path)) is None or stat.size != self.size:
                raise Error("the store dropped the upload.").at(self._store.url(self._path), "write") from None
        self._id = None
        if self._digests:
            joined = b"".join(digest for _, digest in sorted(self._digests.items()))
            self._store.checksums[self._path] = f"{_md5(joined).hexdigest()}-{len(parts)}"

    def abort(self) -> None:
        super().abort()
        if self._id is not None:
            with suppress(Error):
                self._store.request("abort_multipart_upload", self._path, UploadId=self._id)
        self._id = None


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}
