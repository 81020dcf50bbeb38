"""A tensor gives the bytes that its file had when it was opened, or an error. A plugin's bug is not damage."""

import copy
import os
import pickle
import shutil
import time

import fsspec
import numpy as np
import pytest

import ckport
from ckport import Checkpoint, Data, Error, Tensor
from support import filled

pytestmark = pytest.mark.usefixtures("here")


def save(place, value):
    ckport.save({key: np.full(300_000, value, "f4") for key in "uv"}, place, overwrite=True)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))])
@pytest.mark.parametrize("close", [False, True])
def test_a_copied_or_closed_tensor_reads_its_own_file(duplicate, close):
    save("a.safetensors", 1), save("b.safetensors", 7)
    ckpt = ckport.open("a.safetensors")
    tensor = ckpt["u",]
    duplicate(tensor)  # and it is gone at once
    kept = duplicate(tensor)
    if close:
        ckpt.close()
    with ckport.open("b.safetensors") as other:
        assert [each.numpy()[-1] for each in (other["u",], tensor, kept)] == [7, 1, 1]


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz", "msgpack", "pkl", "orbax"])
def test_a_source_that_is_rewritten_after_open_is_an_error(suffix):
    save(f"a.{suffix}", 1), save(f"b.{suffix}", 2)
    with ckport.open(f"a.{suffix}") as ckpt:
        assert ckpt["u",].numpy()[0] == 1
        time.sleep(0.02)
        if suffix == "orbax":
            shutil.copytree("b.orbax", "a.orbax", copy_function=shutil.copyfile, dirs_exist_ok=True)
        else:
            shutil.copyfile(f"b.{suffix}", f"a.{suffix}")
        with pytest.raises(Error, match="changed while it was being read"):
            ckpt["v",].numpy()


@pytest.mark.parametrize("store", ["memory", "s3"])
def test_a_remote_source_that_is_rewritten_after_open_is_an_error(request, store):
    is_s3 = store == "s3"
    place = request.getfixturevalue("s3").at("a.safetensors") if is_s3 else "memory://rewritten/a.safetensors"
    save(place, 1)
    with ckport.open(place) as ckpt:
        save(place, 2)
        with pytest.raises(Error, match="changed while it was being read"):
            ckpt["v",].numpy()


def test_errors_cross_a_process_boundary_whole():
    filled("a.pkl")
    os.truncate("a.pkl", 200)
    with pytest.raises(ckport.Damaged) as caught:
        ckport.load("a.pkl")
    for error in (caught.value, Error("it failed.", ["one", "two"])):
        arrived = pickle.loads(pickle.dumps(error))
        assert (type(arrived), str(arrived), arrived.details) == (type(error), str(error), error.details)


@pytest.mark.parametrize("method", ["sniff", "read", "later"])
def test_a_plugins_bug_is_neither_damage_nor_a_reason_to_fall_back(method):
    def fail_in(where, source):
        return {}["oops"] if where == method and source.name == "step_2.blob" else True

    class Blob:
        def sniff(self, source):
            return source.name.endswith(".blob") and fail_in("sniff", source)

        def read(self, source):
            fail_in("read", source)
            data = Data.later(1, lambda: fail_in("later", source) and source.data().slice(0, 1))
            return Checkpoint({("w",): Tensor("uint8", [1], data)})

    class Plugin:
        @ckport.hookimpl
        def ckport_register(self, registry):
            registry.add_format("blob", Blob)

    for step in (1, 2):
        fsspec.filesystem("file", auto_mkdir=True).pipe(f"run/step_{step}.blob", b"BLOB")
    with pytest.raises(Error, match=r"KeyError: 'oops'\. That is a bug") as caught:
        ckport.load("run", registry=ckport.Registry([Plugin()]))
    assert not isinstance(caught.value, ckport.Damaged)


class Recording(type(fsspec.filesystem("memory"))):
    """A file system with hosts, which notes the options that each is given."""

    protocol, cachable, given = "hosted", False, []

    def __init__(self, host=None, password=None):
        super().__init__()
        self.given.append((host, password))

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"host": url.split("/")[2]}

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.partition("://")[2].partition("/")[2] if "://" in path else path


def test_storage_options_stay_with_their_host():
    fsspec.register_implementation("hosted", Recording, clobber=True)
    filled("memory://hosts/a.npz", overwrite=True)
    source = ckport.Location("hosted://one/hosts/a.npz", {"password": "secret"})
    ckport.load(source, transforms=["average hosted://one/hosts/a.npz"], like="hosted://two/hosts/a.npz")
    assert set(Recording.given) == {("one", "secret"), ("two", None)}
