"""Servers on loopback for the storage tests: moto's S3 behind a proxy that makes faults, and a plain web server."""

import http.client
import itertools
import logging
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import pytest

from ckport import Location
from ckport_plugins.stores import client

KEY, SECRET = "dummy-key-id", "dummy/secret+value"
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
        with self.server.turn:  # as on S3, a conditional write is one step
            fault = self.server.fault(self)
            if fault == "drop":
                status, headers, content = 0, {}, b""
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


class Server(ThreadingHTTPServer):
    """`fault(request)` gives None, a status, "drop", "lost", "cut" or "short"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.turn, self.address = threading.Lock(), f"127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.fault, self.log, self.faults = lambda request: None, [], []

    def handle_error(self, *_):
        pass  # a client that hangs up


class S3(Server):
    def __init__(self):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        self._moto = moto.get_host_and_port()
        super().__init__()
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://{self.address}"}

    def answer(self, request, body):
        connection = http.client.HTTPConnection(*self._moto)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        connection.request(request.command, request.path, body, headers)
        answer = connection.getresponse()
        kept = {k: v for k, v in answer.getheaders() if k.lower() not in ("connection", "server", "date")}
        content = answer.read()
        connection.close()
        return answer.status, kept, content

    def new_bucket(self):
        self.bucket = f"bucket-{next(_BUCKETS)}"
        self.url = f"s3://{self.bucket}"
        self.boto.create_bucket(Bucket=self.bucket)
        self.reset()

    @property
    def boto(self):
        return _boto("http://{}:{}".format(*self._moto))

    def at(self, key):
        return Location(f"{self.url}/{key}", self.options)

    def put(self, key, content):
        self.boto.put_object(Bucket=self.bucket, Key=key, Body=content)

    def get(self, key):
        return self.boto.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def names(self):
        pages = self.boto.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]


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


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)


@pytest.fixture
def s3(monkeypatch):
    """The one S3 server, with a new bucket."""
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)
    _s3().new_bucket()
    return _s3()
