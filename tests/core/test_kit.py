"""The kit can fail: each broken plugin is caught, with a message that says what to fix."""

import json
import os
import random

import numpy as np
import pytest

import ckport
from ckport import Checkpoint, Data, Tensor
from ckport.testing import FormatContract, TransformContract
from support import plugin


class Sound:
    def sniff(self, source):
        return source.head.startswith(b"BLOB")

    def tensor(self, source, offset, dtype, shape):
        return Tensor.from_range(source, offset, dtype, shape)

    def read(self, source):
        with source.open() as file:
            entries, offset, tensors = json.loads(file.readline()[4:]), file.tell(), {}
        for name, dtype, shape in entries:
            tensors[name,] = self.tensor(source, offset, dtype, shape)
            offset += tensors[name,].nbytes
        return Checkpoint(tensors)

    def put(self, tensor, out):
        out.write_tensor(tensor)

    def write(self, ckpt, target):
        with target.create() as out:
            out.write(
                b"BLOB%b\n" % json.dumps([(*path, t.dtype, t.shape) for path, t in ckpt.tensors.items()]).encode()
            )
            for tensor in ckpt.tensors.values():
                self.put(tensor, out)


class SwapsBytes(Sound):
    def put(self, tensor, out):
        out.write(tensor.data.read()[::-1])


class DropsATensor(Sound):
    def write(self, ckpt, target):
        super().write(ckpt.replace(dict(list(ckpt.items())[1:])), target)


class ReadsEagerly(Sound):
    def tensor(self, source, offset, dtype, shape):
        return Tensor(dtype, shape, Data.of(super().tensor(source, offset, dtype, shape).data.read()))


class ClaimsEverything(Sound):
    def sniff(self, source):
        return True


class PadsACutFile(Sound):
    def tensor(self, source, offset, dtype, shape):
        return super().tensor(Data.join([source.data(), Data.of(bytes(999))]), offset, dtype, shape)


class HoldsWholeTensors(Sound):
    def put(self, tensor, out):
        out.write(tensor.data.read())


class StampsTheFile(Sound):
    def write(self, ckpt, target):
        super().write(ckpt, target)
        with (target.parent / f"{target.name}.id").create() as out:
            out.write(random.randbytes(8))


class IgnoresTheRest(Sound):
    def tensor(self, source, offset, dtype, shape):
        found = super().tensor(source, offset, dtype, shape)
        return Tensor(dtype, shape, Data.later(found.nbytes, lambda: found.data))


class DoesWithoutAFile(Sound):
    def write(self, ckpt, target):
        super().write(ckpt.replace(dict(list(ckpt.items())[1:])), target.parent / "more.blob")
        super().write(ckpt.replace(dict(list(ckpt.items())[:1])), target)

    def read(self, source):
        more = source.parent / "more.blob"
        return Checkpoint({**super().read(source), **(super().read(more) if more.exists() else {})})


class UsesTheDisk(Sound):
    def read(self, source):
        os.stat(str(source))
        return super().read(source)


class NamesByDirectory(Sound):
    def read(self, source):
        return super().read(source).map_paths(lambda path: (source.parent.name, *path))


def contract(cls):
    plugins = [plugin(lambda registry: registry.add_format("blob", cls, suffixes=[".blob"]))]
    return type("Contract", (FormatContract,), {"format": "blob", "plugins": plugins})


def reading_contract(cls):
    """The contract of a format that only reads, whose files another plugin writes."""

    class Contract(FormatContract):
        format = "blob"
        plugins = (plugin(lambda registry: registry.add_format("blob", cls, suffixes=[".blob"], writes=False)),)

        def write(self, ckpt, target):
            ckport.save(ckpt, target, registry=ckport.Registry(contract(Sound).plugins))

    return Contract


TestSound = contract(Sound)
TestSoundReader = reading_contract(Sound)


#: Each class, the test that must fail, and its advice.
BROKEN = [
    (SwapsBytes, "test_gives_back_what_it_was_given", "has different bytes.*Fix `write` or `read`"),
    (DropsATensor, "test_gives_back_what_it_was_given", "is missing.*Fix `write` or `read`"),
    (ReadsEagerly, "test_opens_without_reading_tensors", "Tensor.from_range"),
    (ClaimsEverything, "test_claims_nothing_else", "narrow `sniff`"),
    (PadsACutFile, "test_a_cut_file_is_an_error_or_the_right_data", "ckport.Damaged"),
    (HoldsWholeTensors, "test_writes_in_constant_memory", "write_tensor"),
    (StampsTheFile, "test_writes_the_same_bytes_each_time", "random names"),
    (IgnoresTheRest, "test_leaves_out_nothing_in_silence", "second checkpoint.*loss=True"),
    (DoesWithoutAFile, "test_a_missing_file_is_an_error_or_the_right_data", "more.blob.*partial"),
]
BROKEN_READERS = [
    (ReadsEagerly, "test_writes_in_constant_memory", "reading held"),
    (NamesByDirectory, "test_writes_the_same_bytes_each_time", "two copies"),
    (UsesTheDisk, "test_works_on_a_url", "through `Location`"),
]


@pytest.mark.parametrize(
    ("kit", "cls", "test", "advice"),
    [(contract, *case) for case in BROKEN] + [(reading_contract, *case) for case in BROKEN_READERS],
)
def test_a_broken_format_is_caught(tmp_path, kit, cls, test, advice):
    with pytest.raises(AssertionError, match=advice):
        getattr(kit(cls)(), test)(tmp_path)


@pytest.mark.parametrize(
    ("transform", "test", "advice"),
    [
        (
            lambda ckpt: ckpt.map_tensors(lambda t: Tensor.from_array(t.numpy())),
            "test_reads_no_tensor",
            "from_function",
        ),
        (lambda ckpt: ckpt.subtree("a"), "test_loses_no_tensor", "'b' is lost"),
        (lambda ckpt: ckpt.replace({**ckpt, ("n",): random.random()}), "test_is_pure", "Keep no state"),
    ],
)
def test_a_broken_transform_is_caught(transform, test, advice):
    class Contract(TransformContract):
        plugins = (plugin(lambda registry: registry.add_transform("broken", lambda: transform)),)

        def example(self):
            return {"a": np.ones(2), "b": np.ones(3)}

    Contract.transform = "broken"
    with pytest.raises(AssertionError, match=advice):
        getattr(Contract(), test)()


def test_force_spares_a_neighbour_that_a_reader_looks_at(tmp_path):
    class Curious(Sound):
        def read(self, source):
            if (vocabulary := source.parent / "vocabulary.txt").exists():
                vocabulary.read()
            return super().read(source)

    (tmp_path / "vocabulary.txt").write_text("words")
    for _ in range(2):
        ckport.save({}, tmp_path / "x.blob", overwrite=True, registry=ckport.Registry(contract(Curious).plugins))
    assert (tmp_path / "vocabulary.txt").exists()


def test_a_strangers_format_gets_verification_and_runs(tmp_path):
    registry = ckport.Registry(contract(Sound).plugins)
    for step in (9, 10, 11):
        ckport.save({"w": np.int8([step])}, tmp_path, format=f"blob step={step} keep=2", registry=registry)
    assert ckport.steps(tmp_path, registry=registry) == [10, 11]
    with pytest.raises(ckport.Error, match="'w' has different bytes"):
        ckport.save({"w": np.int8([1, 2])}, tmp_path / "x.blob", registry=ckport.Registry(contract(SwapsBytes).plugins))
    assert not (tmp_path / "x.blob").exists()
