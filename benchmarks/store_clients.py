"""A bare upload or download with one S3 client, in ckport's parts and ranges, for `stores.py`.

python benchmarks/store_clients.py s3fs|obstore up|down FILE BUCKET/KEY CONNECTIONS
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

PART, RANGE = 1 << 23, 1 << 22


class S3fs:
    def __init__(self, bucket, key):
        import s3fs

        self.fs, self.path = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 128}), f"{bucket}/{key}"

    def upload(self, file, connections):
        self.fs.put_file(file, self.path, chunksize=PART, max_concurrency=connections)

    def size(self):
        return self.fs.size(self.path)

    def fetch(self, start, stop):
        return self.fs.cat_file(self.path, start=start, end=stop)


class Obstore:
    def __init__(self, bucket, key):
        from obstore.store import S3Store

        endpoint = os.environ["AWS_ENDPOINT_URL"]
        self.store, self.key = S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True}), key

    def upload(self, file, connections):
        with open(file, "rb") as content:
            self.store.put(self.key, content, chunk_size=PART, max_concurrency=connections)

    def size(self):
        return self.store.head(self.key)["size"]

    def fetch(self, start, stop):
        return self.store.get_range(self.key, start=start, end=stop)


def download(client, file, connections):
    def copy(start):
        os.pwrite(out.fileno(), client.fetch(start, min(start + RANGE, size)), start)

    size = client.size()
    with open(file, "wb") as out, ThreadPoolExecutor(connections) as pool:
        list(pool.map(copy, range(0, size, RANGE)))


def main(name, direction, file, path, connections):
    client = {"s3fs": S3fs, "obstore": Obstore}[name](*path.split("/", 1))
    if direction == "up":
        client.upload(file, int(connections))
    else:
        download(client, file, int(connections))


if __name__ == "__main__":
    main(*sys.argv[1:])
