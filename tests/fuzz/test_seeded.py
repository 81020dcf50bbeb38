"""A quick, seeded run of each fuzz target."""

import random

import pytest

from fuzz import targets


@pytest.mark.parametrize("name", targets.TARGETS)
def test_a_mutated_file_opens_or_gives_an_error(tmp_path, monkeypatch, name):
    targets.pass_checksums(monkeypatch.setattr)
    target, chance, opened = targets.Target(name, tmp_path), random.Random(name), []
    assert all(map(target, target.seeds))
    for _ in range(300):
        given = bytearray(chance.choice(target.seeds))
        for _ in range(chance.randint(1, 4)):
            given[chance.randrange(1, len(given))] = chance.randrange(256)
        opened.append(target(bytes(given)))
    assert not all(opened)
