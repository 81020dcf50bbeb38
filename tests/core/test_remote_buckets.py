"""Where real object stores differ from a disk: permissions, placeholders, and each one's own habits."""

import logging
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop
from fsspec.implementations.memory import MemoryFileSystem

import ckport
from ckport_plugins.stores import client, filesystem, parts
from servers import bucket, gcs, serving  # noqa: F401
from support import CORPUS, bits, floats, snapshot

# ruff: noqa: F811

TREE = {"a": floats(2, 3), "b": np.arange(4)}
PERMISSION = "s3:ListBucket|storage.objects.list"


def same(tree, wanted=TREE):
    return {key: bits(value) for key, value in tree.items()} == {key: bits(value) for key, value in wanted.items()}


def upload(server, directory, prefix=""):
    for key, content in snapshot(directory).items():
        server.put(prefix + key, content)


def test_a_single_file_of_any_format_is_read_without_listing(bucket, tmp_path):
    for suffix in ("safetensors", "npz", "msgpack", "pt", "pkl", "pkl.gz"):
        ckport.save(TREE, tmp_path / f"model_7.{suffix}")
    for case in ("keras/keras3-archive", "npz/npy-single"):
        file = min(each for each in (CORPUS / case).iterdir() if each.suffix in (".keras", ".npy"))
        (tmp_path / file.name).write_bytes(file.read_bytes())
    upload(bucket, tmp_path, "models/")
    bucket.deny_listing()
    for file in sorted(tmp_path.iterdir()):
        report = ckport.convert(bucket.at(f"models/{file.name}"), "x.pkl", dry_run=True)
        assert report.notes == ckport.convert(file, "x.pkl", dry_run=True).notes
        assert not ckport.diff(file, bucket.at(f"models/{file.name}"))


@pytest.mark.parametrize("name", ["hub", "hub/model.safetensors.index.json"])
def test_a_model_directory_is_read_without_listing(bucket, tmp_path, cli, name):
    ckport.save(TREE, f"{tmp_path}/hub/", format="safetensors shard=24")
    (tmp_path / "hub/config.json").write_text("{}")
    upload(bucket, tmp_path)
    bucket.deny_listing()
    report = ckport.convert(bucket.at(name), f"{tmp_path}/copy/", dst_format="safetensors shard=24", strict=True)
    assert "only a model's usual files" in " ".join(report.notes)
    assert snapshot(tmp_path / "copy") == snapshot(tmp_path / "hub")
    options = [f"--src-option={key}={value}" for key, value in bucket.options.items()]
    assert "2 tensors" in cli("inspect", f"{bucket.url}/{name}", *options).out


def test_a_listing_that_is_needed_names_its_permission(bucket, tmp_path):
    ckport.save(TREE, tmp_path / "run", format="flax step=3")
    upload(bucket, tmp_path)
    bucket.deny_listing()
    for name in ("run", "run/missing.npz"):
        with pytest.raises(ckport.Error, match=f"That takes the permission ({PERMISSION})"):
            ckport.load(bucket.at(name))
    with pytest.raises(ckport.Error, match=f"That takes the permission ({PERMISSION})"):
        ckport.save(TREE, bucket.at("run/model.safetensors"))
    assert bucket.names() == ["run/checkpoint_3"]


def test_a_file_that_may_be_a_piece_says_that_the_others_could_not_be_looked_for(s3, tmp_path):
    for rank in (0, 1):
        ckport.save(TREE, tmp_path / f"rank_{rank}.pt")
    upload(s3, tmp_path)
    s3.deny_listing()
    assert "cannot be listed" in " ".join(ckport.convert(s3.at("rank_0.pt"), tmp_path / "x.pt").losses)


def test_a_file_that_may_not_be_read_is_not_taken_for_a_missing_one(s3):
    ckport.save(TREE, s3.at("x.npz"))
    s3.fault = lambda request: "denied" if request.path.endswith("x.npz") else None
    with pytest.raises(ckport.Error, match="PermissionError"):
        ckport.load(s3.at("x.npz"))


def test_pruning_takes_the_placeholders_along(bucket):
    ckport.save(TREE, bucket.at("run"), format="orbax step=1")
    for placeholder in ("run/", "run/1/", "run/1/default/", "run/1/default/empty/"):
        bucket.put(placeholder, b"")
    ckport.save(TREE, bucket.at("run"), format="orbax step=2 keep=1")
    assert [name for name in bucket.names() if not name.startswith("run/2/")] == ["run/"]


@pytest.mark.parametrize(("name", "to"), [("x.safetensors", None), ("x.orbax", None), ("hub/", "safetensors shard=24")])
def test_gcs_gets_the_bytes_that_a_disk_gets_and_gives_them_back(gcs, tmp_path, name, to):
    ckport.save(TREE, f"{tmp_path}/{name}", format=to)
    ckport.save({"old": floats(1)}, gcs.at(name), format=to)
    ckport.save(TREE, gcs.at(name), format=to, overwrite=True)
    assert {key: gcs.get(key) for key in gcs.names()} == snapshot(tmp_path)
    assert same(ckport.load(gcs.at(name)))


def test_a_directory_with_a_placeholder_is_a_directory_on_gcs(gcs, tmp_path):
    ckport.save(TREE, tmp_path / "run", format="flax step=3")
    upload(gcs, tmp_path)
    gcs.put("run/", b"")
    assert same(ckport.load(gcs.at("run")))


def test_gcs_that_stays_down_is_asked_as_often_as_any_store_and_nothing_is_logged(gcs, caplog):
    gcs.fault = lambda request: 503
    with caplog.at_level(logging.INFO), pytest.raises(ckport.Error, match="Gave up"):
        ckport.load(gcs.at("x.npz"))
    assert len(gcs.log) == client.ATTEMPTS
    assert not caplog.records


class Flat(MemoryFileSystem):
    """A store of its own, which copies in order to move."""

    cachable = False
    mv = AbstractFileSystem.mv

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.rpartition("://")[2].strip("/")


@pytest.fixture
def mounted(monkeypatch):
    """Puts a file system in the place of a scheme's."""

    def mount(scheme, kind):
        monkeypatch.setattr(kind, "store", {})
        monkeypatch.setattr(kind, "pseudo_dirs", [""])
        monkeypatch.setattr(fsspec, "get_filesystem_class", {scheme: kind}.get)
        return kind

    return mount


class Zonal(Flat):
    """GCS with real folders, which stay when their files go, and with neither copies nor joins."""

    loop = property(lambda self: get_loop())

    async def _is_zonal_bucket(self, name):
        return True

    async def _get_object(self, path):
        raise FileNotFoundError(path)

    def _open(self, path, mode="rb", **options):
        if "r" not in mode:
            self.makedirs(self._parent(path), exist_ok=True)
        return super()._open(path, mode, **options)

    def rm_file(self, path):
        if path.endswith("/"):
            raise FileNotFoundError(path)
        super().rm_file(path)

    def mv_file(self, source, target):
        self.pipe_file(target, self.cat_file(source))
        self.rm_file(source)

    cp_file = merge = None


def test_a_zonal_bucket_is_written_without_copies_and_its_folders_are_removed(mounted, monkeypatch):
    monkeypatch.setattr(parts, "PART", 16)
    fs = mounted("gs", Zonal)
    for step in (1, 2):
        ckport.save(TREE, "gs://b/run", format=f"orbax step={step} keep=1")
    assert same(ckport.load("gs://b/run"))
    assert fs().ls("b/run", detail=False) == ["/b/run/2"]


class Azure(Flat):
    """A copy's target is empty until it has been looked at three times, and stays so if its source goes first."""

    copies, looks = (), 3

    def cp_file(self, source, target):
        self.pipe_file(target, b"")
        self.copies = iter([None] * self.looks + [(source, target)])

    def info(self, path, **options):
        if (copy := next(iter(self.copies), None)) and self._strip_protocol(copy[0]) in self.store:
            super().cp_file(*copy)
        return super().info(path, **options)


def test_a_copy_that_the_store_only_starts_is_waited_for(mounted, monkeypatch):
    mounted("az", Azure)
    ckport.save(TREE, "az://container/x.npz")
    assert same(ckport.load("az://container/x.npz"))
    monkeypatch.setattr(filesystem, "COPY_PATIENCE", 0)
    with pytest.raises(ckport.Error, match="did not finish copying"):
        ckport.save(TREE, "az://container/y.npz")


class Ftp(Flat):
    """One connection, on which a second command would garble the first one's answer."""

    connection = threading.Lock()

    def cat_file(self, path, **options):
        assert self.connection.acquire(blocking=False)
        time.sleep(0.02)
        self.connection.release()
        return super().cat_file(path, **options)


def test_a_store_with_one_connection_is_asked_by_one_thread_at_a_time(mounted):
    mounted("ftp", Ftp)
    ckport.save(tree := {"w": floats(3 << 20)}, "ftp://127.0.0.1/x.safetensors")
    assert same(ckport.load("ftp://127.0.0.1/x.safetensors"), tree)


@pytest.mark.parametrize("name", ["owner/typo", "datasets/owner/typo", "owner/typo/model.safetensors"])
def test_a_mistyped_repository_is_missing(tmp_path, name):
    with serving(tmp_path) as hub, pytest.raises(ckport.Error, match=f"hf://{name}: there is no such file"):
        hub.answer = lambda request, body: (404, {"X-Error-Code": "RepoNotFound"}, b"")
        ckport.load(ckport.Location(f"hf://{name}", {"endpoint": hub.url, "token": False}))
