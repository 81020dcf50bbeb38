"""A malformed header or index is damage, and says what is wrong."""

import copy
import json
import random

import pytest
import safetensors.numpy

import ckport
from ckport import Damaged, Error
from support import floats

HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
    "b": {"dtype": "U8", "shape": [2, 2], "data_offsets": [8, 12]},
    "c": {"dtype": "F16", "shape": [0, 3], "data_offsets": [12, 12]},
}
INDEX = {"metadata": {"total_size": 12}, "weight_map": dict.fromkeys("abc", "shard.safetensors")}
ODD = [
    None,
    True,
    -1,
    0,
    8,
    2**62,
    2**70,
    1.5,
    "",
    "F32",
    "\ud800",
    "a\0",
    "x" * 300,
    [],
    [0],
    [8, 0],
    [[]],
    {},
    {"a": 1},
]


def pack(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(12)


def mutated(document, chance):
    """With one value replaced, dropped or given another key."""
    root = [copy.deepcopy(document)]
    parent, key = root, 0
    while isinstance(child := parent[key], dict | list) and child and chance.random() < 0.9:
        parent, key = child, chance.choice(list(child) if isinstance(child, dict) else range(len(child)))
    how = "replace" if parent is root else chance.choice(["replace", "replace", "drop", "rename"])
    if how == "replace":
        parent[key] = chance.choice(ODD)
    elif how == "rename" and isinstance(parent, dict):
        parent[str(chance.choice(ODD))] = parent.pop(key)
    else:
        del parent[key]
    return root[0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"a": 3}, "entry for 'a' is not a JSON object"),
        ({"a": HEADER["a"] | {"dtype": ["F32"]}}, "'a' has the dtype"),
        ({"a": HEADER["a"] | {"shape": 2}}, "'a' has the shape 2"),
        ({"a": HEADER["a"] | {"shape": [3]}}, "at 'a', a tensor of"),
        ({"a": HEADER["a"] | {"data_offsets": [0.0, 8]}}, "'a' has the data_offsets"),
        ({"a": HEADER["a"] | {"data_offsets": [-8, 0]}}, "'a' has the data_offsets"),
        ({"__metadata__": ["pt"]}, "not a map of strings"),
        ({"\ud800": HEADER["c"]}, "not Unicode"),
    ],
)
def test_damage_names_its_cause(tmp_path, change, said):
    (tmp_path / "in.safetensors").write_bytes(pack(HEADER | change))
    with pytest.raises(Damaged, match=said):
        ckport.open(tmp_path / "in.safetensors")


def test_a_mutated_header_is_damage_or_reads_as_the_library_reads_it(tmp_path):
    chance, file, opened = random.Random(0), tmp_path / "in.safetensors", 0
    for _ in range(600):
        header = mutated(HEADER, chance)
        file.write_bytes(pack(header))
        try:
            ours = ckport.load(file, format="safetensors")
        except Damaged:
            continue
        opened += 1
        # The library is stricter about the metadata, which holds no tensor.
        theirs = safetensors.numpy.load(pack(header | {"__metadata__": {}}))
        assert {key: array.shape for key, array in ours.items()} == {key: array.shape for key, array in theirs.items()}
    assert 0 < opened < 300


def test_a_mutated_index_is_refused_on_purpose_or_gives_every_tensor(tmp_path):
    chance, refused = random.Random(0), 0
    (tmp_path / "shard.safetensors").write_bytes(pack(HEADER))
    for _ in range(300):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(mutated(INDEX, chance)))
        try:
            assert ckport.load(tmp_path).keys() == set("abc")
        except Error as error:
            assert isinstance(error, Damaged), error
            refused += 1
    assert 0 < refused < 300


def test_each_shard_names_the_tied_weights_that_were_left_out(tmp_path):
    tied = floats(64)
    tree = {"wte.weight": tied, "h.0.bias": floats(64, seed=1), "lm_head.weight": tied, "h.1.bias": floats(64, seed=2)}
    ckport.save(tree, f"{tmp_path}/", format="safetensors shard=300 ties=once")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    names = ["h.0.bias", "lm_head.weight", "h.1.bias"]
    assert index["weight_map"] == {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(names, 1)}
    for name, shard in index["weight_map"].items():
        with safetensors.safe_open(tmp_path / shard, "np") as file:
            assert (file.keys(), file.metadata()["wte.weight"]) == ([name], "lm_head.weight")
    found = ckport.load(tmp_path)
    assert list(found) == list(tree) and found["wte.weight"] is found["lm_head.weight"]


def test_a_header_may_be_padded_in_front_as_the_library_allows(tmp_path):
    header = b'  {"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    (file := tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header + b"\x07")
    assert ckport.load(file)["w"].tolist() == safetensors.numpy.load_file(file)["w"].tolist() == [7]
