"""S3, where each request is made and retried on its own, down to the parts of an upload."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from ckport import Error, Registry, Stat, StoreWriter

from .client import Client, status_of
from .filesystem import PART, RemoteStore
from .objects import ObjectStore, split_login

_MOST_COPIED = 1 << 27  # with one request, which must answer within the client's time limit


class S3Store(ObjectStore):
    def __init__(self, options: dict[str, Any], client: Client) -> None:
        import fsspec

        # s3fs and botocore each retry some faults, which would multiply with the client's attempts.
        config = {"retries": {"total_max_attempts": 1}, **options.get("config_kwargs", {})}
        fs = fsspec.filesystem("s3", **{**options, "config_kwargs": config})
        fs.retries = 1
        super().__init__(fs, client, "s3://")

    @classmethod
    def _reach(
        cls, scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry
    ) -> tuple[RemoteStore, str]:
        login, path = split_login(rest.rstrip("/"))
        credentials = {} if login is None else {"key": unquote(login[0]), "secret": unquote(login[1])}
        return cls({**credentials, **options, "use_listings_cache": False}, client), path

    def request(self, method: str, path: str, *expected: type[OSError], **fields: Any) -> Any:
        where = _address(path)
        return self.call("write", path, lambda: self.fs.call_s3(method, **where, **fields), *expected)

    def stat(self, path: str) -> Stat | None:
        if "?versionId=" in path and not self.fs.version_aware:
            raise Error(
                f"in {self.url(path)}, s3fs takes ?versionId= for a version",
                remedy="Pass the option version_aware=true.",
            )
        return super().stat(path)

    def create(self, path: str) -> StoreWriter:
        return _Multipart(self, path)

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
        upload, size = _Multipart(self, target), max(_MOST_COPIED, -(-stat.size // 10_000))
        try:
            for start in range(0, stat.size, size):
                upload.copy(source, start, min(start + size, stat.size))
            upload.close()
        finally:
            upload.abort()


class _Multipart:
    """A new object, which appears whole when it is closed."""

    seekable = False

    def __init__(self, store: S3Store, path: str) -> None:
        self._store, self._path = store, path
        self._buffer, self._size = bytearray(), 0
        self._id: str | None = None
        self._parts: list[dict[str, Any]] = []

    def reserve(self, offset: int, size: int) -> None:
        pass

    def pwrite(self, offset: int, chunk: bytes | bytearray | memoryview) -> None:
        self._buffer += chunk
        # An upload has at most 10,000 parts, so they grow; up to 40 GB they are equal, as some servers demand.
        while len(self._buffer) >= (size := PART << max(len(self._parts) // 500 - 9, 0)):
            self._send(size)

    def copy(self, source: str, start: int, stop: int) -> None:
        self._add("upload_part_copy", CopySource=_address(source), CopySourceRange=f"bytes={start}-{stop - 1}")
        self._size += stop - start

    def close(self) -> None:
        if self._id is None:
            self._store.put(self._path, bytes(self._buffer))
            self._buffer.clear()
            return
        if self._buffer:
            self._send(len(self._buffer))
        try:
            fields = {"UploadId": self._id, "MultipartUpload": {"Parts": self._parts}}
            self._store.request("complete_multipart_upload", self._path, FileNotFoundError, **fields)
        except FileNotFoundError:  # an attempt whose answer was lost may have completed it
            if (stat := self._store.stat(self._path)) is None or stat.size != self._size:
                raise Error("the store dropped the upload.").at(self._store.url(self._path), "write") from None
        self._id = None

    def abort(self) -> None:
        if self._id is not None:
            with suppress(Error):
                self._store.request("abort_multipart_upload", self._path, UploadId=self._id)
        self._id = None

    def _send(self, size: int) -> None:
        self._add("upload_part", Body=bytes(memoryview(self._buffer)[:size]))
        del self._buffer[:size]
        self._size += size

    def _add(self, method: str, **fields: Any) -> None:
        self._id = self._id or self._store.request("create_multipart_upload", self._path)["UploadId"]
        number = len(self._parts) + 1
        answer = self._store.request(method, self._path, UploadId=self._id, PartNumber=number, **fields)
        self._parts.append({"PartNumber": number, "ETag": answer.get("CopyPartResult", answer)["ETag"]})


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}
