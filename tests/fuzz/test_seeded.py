"""A quick, seeded run of each fuzz target, and proof that the fuzzer notices a parser's bug."""

import json
import random

import pytest

import ckport
from ckport_plugins.formats import msgpack
from fuzz import targets
from fuzz.mutations import mutate


def fuzz(name, scratch, count):
    """Whether each of `count` mutated inputs opened."""
    target, chance = targets.Target(name, scratch), random.Random(name)
    assert all(map(target, target.seeds))
    seeds = (chance.choice(target.seeds) for _ in range(count))
    return [target(seed[:1] + mutate(seed[1:], chance)) for seed in seeds]


@pytest.mark.parametrize("name", targets.TARGETS)
def test_a_mutated_file_opens_or_gives_a_deliberate_error(tmp_path, monkeypatch, request, name):
    targets.pass_checksums(monkeypatch.setattr)
    opened = fuzz(name, tmp_path, 10_000 if request.config.getoption("--thorough") else 300)
    assert any(opened) and not all(opened)


def test_the_fuzzer_finds_a_check_that_was_taken_out(tmp_path, monkeypatch):
    monkeypatch.setattr(msgpack, "_in_order", lambda items: [items[str(index)] for index in range(len(items))])
    with pytest.raises(AssertionError, match="a stray Bug"):
        fuzz("msgpack", tmp_path, 300)


def size_of(header):
    return header["size"]


def unguarded(text):
    return size_of(json.loads(text))


def guarded_as_a_whole(text):
    try:
        return unguarded(text)
    except Exception as error:
        raise ckport.Damaged("it is malformed") from error


def guarded_over_several_steps(text):
    try:
        header = json.loads(text)
        return header["size"]
    except (ValueError, KeyError):
        raise ckport.Damaged("it is malformed") from None


def excused_by_a_note(text):
    try:
        return unguarded(text)
    except Exception:
        ckport.note("Its header was ignored.", loss=True)
        return 0


def validating(text):
    try:
        header = json.loads(text)
    except ValueError as error:
        raise ckport.Damaged("it is not JSON") from error
    if "size" not in header:
        raise ckport.Damaged("it lacks a size")
    return size_of(header)


def opens_with(parse, tmp_path, text):
    """Reads a file through a format of this module's, which counts as ours."""

    class Planted:
        def read(self, source):
            return ckport.Checkpoint.from_tree({"size": parse(source.read())})

    registry = ckport.Registry(installed=False)
    registry.add_format("planted", Planted, suffixes=[".planted"])
    (file := tmp_path / "in.planted").write_text(text)
    return targets.opens(lambda: ckport.open(file, registry=registry), (*targets.OURS, __name__.partition(".")[0]))


@pytest.mark.parametrize("parse", [unguarded, guarded_as_a_whole, guarded_over_several_steps, excused_by_a_note])
def test_a_stray_exception_fails_the_fuzzer_however_it_is_dressed(tmp_path, parse):
    assert opens_with(parse, tmp_path, '{"size": 1}')
    with pytest.raises(AssertionError, match=r"a stray .*KeyError"):
        opens_with(parse, tmp_path, "{}")


@pytest.mark.parametrize("text", ["{", "{}"])
def test_a_check_or_a_guard_around_one_library_call_passes(tmp_path, text):
    assert not opens_with(validating, tmp_path, text)
