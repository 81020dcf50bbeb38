"""One large file to and from a real S3 server on loopback, behind a slow link, beside rclone, s3fs and obstore.

    python benchmarks/stores.py /some/disk

It needs SeaweedFS's `weed` and `rclone` on PATH (conda-forge has both), and s3fs and obstore. The others get as many
connections as ckport was seen to use. The target is at most 1.5 times rclone's time, up and down.
"""

import argparse
import asyncio
import filecmp
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from measure import once, row, table

HOST, BUCKET, LOGIN = "127.0.0.1", "bench", "dummy"
CKPORT = [sys.executable, "-m", "ckport", "convert", "--force"]
CLIENTS = [sys.executable, Path(__file__).with_name("store_clients.py")]
REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /")
BULK = 1 << 15  # a read this large is part of a file


class Link:
    """A proxy that delays each request, caps each connection's rate, and counts."""

    def __init__(self, upstream, latency, rate):
        self.upstream, self.latency, self.rate = upstream, latency, rate
        self.requests = self.moving = self.most = 0
        self.copy_started, self.copy_seconds = None, 0  # of the last copy on the server
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self.serve, HOST, 0, limit=1 << 18))
        self.url = f"http://{HOST}:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, self.upstream, limit=1 << 18)
        await asyncio.gather(self.carry(from_client, to_server), self.carry(from_server, to_client))

    def count(self, request):
        self.requests += 1
        if b"x-amz-copy-source" in request[:4096].lower():
            self.copy_started = self.copy_started or time.monotonic()
        elif request.startswith(b"DELETE") and self.copy_started:  # of the copy's source
            self.copy_started, self.copy_seconds = None, time.monotonic() - self.copy_started

    async def carry(self, reader, writer):
        due = 0
        with suppress(ConnectionError):
            while chunk := await reader.read(1 << 18):
                if REQUEST.match(chunk):
                    self.count(chunk)
                    await asyncio.sleep(self.latency)
                # A late wake-up is made good, but an idle connection saves nothing up.
                due = max(due, time.monotonic() - 0.01) + len(chunk) / self.rate
                count = int(len(chunk) >= BULK)
                self.moving += count
                self.most = max(self.most, self.moving)
                await asyncio.sleep(due - time.monotonic())
                self.moving -= count
                writer.write(chunk)
                await writer.drain()
        writer.close()


@contextmanager
def seaweed(directory):
    """Yields the port of an S3 server with one bucket."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as probes:
        ports = {name: probes.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}
    user = {"name": LOGIN, "credentials": [{"accessKey": LOGIN, "secretKey": LOGIN}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = {"ip": HOST, "ip.bind": HOST, "dir": ".", "master.telemetry": "false", "volume.max": 100, **ports}
    flags |= {"master.volumeSizeLimitMB": 1000, "s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0}
    flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
    with (directory / "log").open("w") as log:
        words = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        server = subprocess.Popen(words, cwd=directory, stdout=log, stderr=log)
    try:
        make_bucket(ports["s3.port"], directory / "log")
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


def make_bucket(port, log):
    import s3fs

    fs, deadline = s3fs.S3FileSystem(endpoint_url=f"http://{HOST}:{port}"), time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(Exception), socket.create_connection((HOST, port)):
            fs.makedirs(BUCKET, exist_ok=True)
            return
        time.sleep(0.5)
    raise SystemExit(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


def make_source(path, megabytes):
    """Tensors of the sizes that a model mixes. Another process makes them, so that this one stays small."""
    code = """if True:
        import itertools, sys, numpy, ckport
        rng, left, tree = numpy.random.default_rng(0), int(sys.argv[2]) * 10**6, {}
        for number, size in enumerate(itertools.cycle([1 << 26, 1 << 12, 1 << 21, 1 << 21, 1 << 23, 1 << 23])):
            if left <= 0:
                break
            tree[f"w{number}"] = rng.random((min(size, left) // 4096 + 1, 1024), "f4")
            left -= size
        ckport.save(tree, sys.argv[1])
    """
    once([sys.executable, "-c", code, path, megabytes])


class Result(NamedTuple):
    seconds: float
    megabytes: float
    requests: int
    connections: int


def compare(directory, link, rounds, memory):
    source, copy = directory / "source.safetensors", directory / "copy.safetensors"
    ours, theirs = f"s3://{BUCKET}/ours.safetensors", f"{BUCKET}/theirs"
    ckport = [*CKPORT, *(["--memory", memory] if memory else [])]

    def best(*words, downloads=False):
        results = []
        for _ in range(rounds):
            copy.unlink(missing_ok=True)
            link.requests = link.most = 0
            results.append(Result(*once(words), link.requests, link.most))
            if downloads and not filecmp.cmp(source, copy, shallow=False):
                raise SystemExit(f"{words} gave other bytes")
        return min(results)

    def rclone(count):
        return [
            *("rclone", "copyto", "--config=", "--no-check-dest", "--ignore-checksum", "--s3-disable-checksum"),
            *("--s3-provider=SeaweedFS", "--s3-env-auth", "--s3-no-check-bucket", f"--s3-endpoint={link.url}"),
            *("--s3-chunk-size=8M", "--s3-upload-cutoff=8M", f"--s3-upload-concurrency={count}"),
            *("--multi-thread-chunk-size=8M", "--multi-thread-cutoff=8M", f"--multi-thread-streams={count}"),
        ]

    def show(name, result, base):
        cost = f"{result.seconds:.1f}", f"{result.seconds / base.seconds:.2f}", f"{result.megabytes:.0f}"
        row(name, *cost, str(result.connections), str(result.requests))

    table("Job", "Seconds", "Times rclone", "Peak MB", "Connections", "Requests")
    up = best(*ckport, source, ours, "--no-verify")
    publishing = link.copy_seconds
    base = best(*rclone(up.connections), source, f":s3:{theirs}")
    show("up: rclone", base, base)
    show("up: ckport, without the read-back", up, base)
    show("up: ckport, verified by the store's checksum", best(*ckport, source, ours), base)
    unread, read = (best(*ckport, source, f"s3://{BUCKET}/ours.pt", *flags) for flags in (["--no-verify"], []))
    show("up: ckport, as a zip archive that is read back", read, base)
    for client in ("s3fs", "obstore"):
        show(f"up: {client}", best(*CLIENTS, client, "up", source, theirs, up.connections), base)

    down = best(*ckport, ours, copy, "--no-verify", downloads=True)
    base = best(*rclone(down.connections), f":s3:{theirs}", copy, downloads=True)
    show("down: rclone", base, base)
    show("down: ckport", down, base)
    for client in ("s3fs", "obstore"):
        show(f"down: {client}", best(*CLIENTS, client, "down", copy, theirs, down.connections, downloads=True), base)
    show("store to store: ckport", best(*ckport, ours, f"s3://{BUCKET}/again.safetensors", "--no-verify"), base)
    print(f"\nOf ckport's upload, {publishing:.1f} s are the server's copy to the final name.")
    print(f"Reading back adds {read.seconds - unread.seconds:.1f} s, where no checksum of the store stands in for it.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--rate", type=float, default=10, help="MB/s of each connection")
    parser.add_argument("--latency", type=float, default=30, help="milliseconds added to each request")
    parser.add_argument("--memory", help="ckport's budget")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    if missing := [name for name in ("weed", "rclone") if shutil.which(name) is None]:
        raise SystemExit(f"{' and '.join(missing)} must be on PATH.")
    for name in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_"))]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=LOGIN, AWS_SECRET_ACCESS_KEY=LOGIN, AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy=HOST, NO_PROXY=HOST)
    arguments.directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.directory.resolve()) as name:
        (directory := Path(name)).joinpath("server").mkdir()
        make_source(directory / "source.safetensors", arguments.megabytes)
        with seaweed(directory / "server") as port:
            link = Link(port, arguments.latency / 1000, arguments.rate * 1e6)
            os.environ["AWS_ENDPOINT_URL"] = link.url
            make_source(f"s3://{BUCKET}/warm.safetensors", 1)  # the server's first write takes many seconds
            print(f"{arguments.megabytes} MB, {arguments.latency:g} ms a request, {arguments.rate:g} MB/s a connection")
            compare(directory, link, arguments.rounds, arguments.memory)


if __name__ == "__main__":
    main()
