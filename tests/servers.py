"""Servers on loopback for the storage tests: S3 and GCS behind a proxy that makes faults, and a plain web server."""

import http.client
import itertools
import json
import logging
import os
import socket
import threading
from contextlib import closing, contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import pytest

from ckport import Location
from ckport_plugins.stores import client

os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # or gcsfs asks Google itself about each bucket, over gRPC

KEY, SECRET = "dummy-key-id", "dummy/secret+value"
_MARK = "placeholder-mark"  # the GCS emulator cannot keep a name that ends in a slash, so the proxy adds this
_BUCKETS = itertools.count()


class Request(NamedTuple):
    method: str
    path: str
    headers: object
    sent: int  # bytes in the answer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.crowd.join(self)
        with self.server.turn:  # as on S3, a conditional write is one step
            fault = self.server.fault(self)
            if fault == "drop":
                status, headers, content = 0, {}, b""
            elif fault == "denied":
                status, headers, content = 403, {}, self.server.denial
            elif isinstance(fault, int):
                text = f"<Error><Code>{fault}</Code><Message>refused {self.path} {KEY} {SECRET}</Message></Error>"
                status, headers, content = fault, {}, text.encode()
            else:
                status, headers, content = self.server.answer(self, body)
            self.server.log.append(Request(self.command, self.path, self.headers, len(content)))
            self.server.faults += [fault] if fault else []
        self.close_connection = fault in ("drop", "lost", "cut")
        if fault in ("drop", "lost"):  # the second after the server has acted
            return
        if fault == "short":  # an answer that is whole but for its content
            content = content[: len(content) // 2]
        if self.command != "HEAD":
            headers["Content-Length"] = len(content)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def log_message(self, *_):
        pass


class Crowd:
    """Holds the requests that it `counts` until `size` of them are there at once, or no more come."""

    def __init__(self, counts=lambda request: False, size=0):
        self.counts, self.size, self.most = counts, size, 0
        self._waiting, self._changed = 0, threading.Condition()

    def join(self, request):
        if not self.counts(request):
            return
        with self._changed:
            self._waiting += 1
            self.most = max(self.most, self._waiting)
            self._changed.notify_all()
            while self.most < self.size and self._changed.wait(0.5):
                pass
            self._waiting -= 1


class Server(ThreadingHTTPServer):
    """`fault(request)` gives None, a status, "denied", "drop", "lost", "cut" or "short"."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.turn, self.address = threading.Lock(), f"127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.fault, self.log, self.faults, self.crowd = lambda request: None, [], [], Crowd()

    def handle_error(self, *_):
        pass  # a client that hangs up


class Proxy(Server):
    def answer(self, request, body):
        connection = http.client.HTTPConnection(*self.upstream)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        connection.request(request.command, request.path, body, headers)
        answer = connection.getresponse()
        kept = {k: v for k, v in answer.getheaders() if k.lower() not in ("connection", "server", "date")}
        content = answer.read()
        connection.close()
        return answer.status, kept, content

    def at(self, key):
        return Location(f"{self.url}/{key}", self.options)


class S3(Proxy):
    denial = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"

    def __init__(self):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        self.upstream = moto.get_host_and_port()
        super().__init__()
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://{self.address}"}

    def deny_listing(self):
        """As S3 does, which then does not tell that a key is missing either."""
        there = {f"/{self.bucket}/{quote(name)}" for name in self.names()}
        self.fault = lambda request: (
            "denied" if request.command in ("GET", "HEAD") and request.path not in there else None
        )

    def new_bucket(self):
        self.bucket = f"bucket-{next(_BUCKETS)}"
        self.url = f"s3://{self.bucket}"
        self.boto.create_bucket(Bucket=self.bucket)
        self.reset()

    @property
    def boto(self):
        return _boto("http://{}:{}".format(*self.upstream))

    def put(self, key, content):
        self.boto.put_object(Bucket=self.bucket, Key=key, Body=content)

    def get(self, key):
        return self.boto.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def names(self):
        pages = self.boto.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]


class Gcs(Proxy):
    denial = b'{"error": {"code": 403, "message": "The caller does not have storage.objects.list access."}}'

    def __init__(self):
        from gcp_storage_emulator.server import create_server

        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.upstream = probe.getsockname()
        emulator = create_server(*self.upstream, in_memory=True)
        emulator._api.daemon = True
        emulator.start()
        super().__init__()
        self.options = {"token": "anon", "project": "test", "endpoint_url": f"http://{self.address}"}

    def answer(self, request, body):
        if request.command == "DELETE" and request.path.endswith("%2F"):
            request.path += _MARK
        status, headers, content = super().answer(request, body)
        if _MARK.encode() in content:
            listing = json.loads(content)
            for item in (item for item in listing["items"] if item["name"].endswith(_MARK)):
                item.update(name=item["name"].removesuffix(_MARK), size="0")
            content = json.dumps(listing).encode()
        return status, headers, content

    def deny_listing(self):
        there = {f"/b/{self.bucket}/o/{quote(name, safe='')}" for name in self.names()}

        def is_allowed(request):
            return request.command != "GET" or urlsplit(request.path).path.partition("/v1")[2] in there

        self.fault = lambda request: None if is_allowed(request) else "denied"

    def new_bucket(self):
        self.bucket = f"bucket-{next(_BUCKETS)}"
        self.url = f"gs://{self.bucket}"
        self._ask("/storage/v1/b", json.dumps({"name": self.bucket}).encode(), "application/json")
        self.reset()

    def put(self, key, content):
        if key.endswith("/"):
            key, content = key + _MARK, b"-"
        self._ask(f"/upload/storage/v1/b/{self.bucket}/o?uploadType=media&name={quote(key, safe='')}", content)

    def get(self, key):
        return self._ask(f"/download/storage/v1/b/{self.bucket}/o/{quote(key, safe='')}?alt=media")

    def names(self):
        items = json.loads(self._ask(f"/storage/v1/b/{self.bucket}/o"))["items"]
        return sorted(each["name"].removesuffix(_MARK) for each in items)

    def _ask(self, path, body=None, kind="application/octet-stream"):
        with closing(http.client.HTTPConnection(*self.upstream)) as connection:
            connection.request("GET" if body is None else "POST", path, body, {"Content-Type": kind})
            answer = connection.getresponse()
            assert answer.status == 200
            return answer.read()


@cache
def _boto(endpoint):
    import boto3

    login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **login)


class Web(Server):
    def __init__(self, root, *, ranges=True, index=False):
        super().__init__()
        self.root, self.ranges, self.index, self.url = Path(root), ranges, index, f"http://{self.address}"

    def answer(self, request, body):
        path = urlsplit(request.path).path
        file = self.root / unquote(path).lstrip("/")
        if file.is_dir() and self.index:
            if not path.endswith("/"):
                return 301, {"Location": f"{path}/"}, b""
            names = ["../", "?C=N", *(quote(each.name) + "/" * each.is_dir() for each in file.iterdir())]
            return 200, {"Content-Type": "text/html"}, "".join(f'<a href="{name}">x</a>' for name in names).encode()
        if not file.is_file():
            return 404, {}, b""
        content, wanted = file.read_bytes(), request.headers.get("Range")
        if not wanted or not self.ranges:
            return 200, {}, content
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        return 206, {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]


@contextmanager
def serving(root, **habits):
    with Web(root, **habits) as web:
        yield web
        web.shutdown()


@cache
def _s3():
    return S3()


@cache
def _gcs():
    return Gcs()


@pytest.fixture
def gcs(no_pauses):
    """The one GCS server, with a new bucket."""
    _gcs().new_bucket()
    return _gcs()


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)


@pytest.fixture
def s3(monkeypatch):
    """The one S3 server, with a new bucket."""
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)
    _s3().new_bucket()
    return _s3()
