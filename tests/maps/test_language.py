"""Each construct of the map language gives what NumPy gives by hand, runs backwards, and refuses what is not whole."""

import json
import pickle
import random
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckport
from ckport import Checkpoint, Error
from ckport_plugins.maps.language.names import quoted

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mapped(text, arrays, settings="", **options):
    Path("m.map").write_bytes(text if isinstance(text, bytes) else text.encode())
    ckport.save(arrays, "source.pkl", overwrite=True)
    with ckport.open("source.pkl", transforms=[f"map m.map {settings}"], **options) as ckpt:
        return {"/".join(map(str, path)): tensor.numpy() for path, tensor in ckpt.tensors.items()}


def assert_equal(found, expected):
    assert {name: (each.dtype, each.shape, each.tobytes()) for name, each in found.items()} == {
        name: (each.dtype, each.shape, each.tobytes()) for name, each in expected.items()
    }


def assert_both_ways(text, left, right, settings=""):
    assert_equal(mapped(text, left, settings), right)
    assert_equal(mapped(text, right, f"{settings} reverse=true"), left)


def refusal(text, arrays, settings=""):
    with pytest.raises(Error) as caught:
        mapped(text, arrays, settings)
    assert "bug" not in str(caught.value)
    return str(caught.value)


def test_heads_are_split_and_their_halves_interleaved():
    q = normal(24, 5)
    text = "size heads = 3\nq.weight [(heads 2 half) width] = q/kernel [width heads (half 2)]"
    assert_both_ways(text, {"q.weight": q}, {"q/kernel": q.reshape(3, 2, 4, 5).transpose(3, 0, 2, 1).reshape(5, 3, 8)})


def test_layers_and_experts_are_stacked_in_numerical_order():
    left = {f"h.{layer}.e{expert}": normal(2, 3) for layer in range(11) for expert in range(4)}
    stacks = np.array([[left[f"h.{layer}.e{expert}"] for expert in range(4)] for layer in range(11)])
    left = dict(sorted(left.items()))
    assert_both_ways("h.{layer}.e{expert} [a b] = w [expert layer b a]", left, {"w": stacks.transpose(1, 0, 3, 2)})


def test_unequal_parts_are_fused_group_by_group():
    q, k, v = normal(12, 5), normal(4, 5), normal(4, 5)
    text = """
    size groups = 2
    size dim = 2
    q [(groups queries dim) width] = qkv [(groups (queries + kv) dim) width]
    {kv:k|v} [(groups dim) width]  = qkv [(groups (queries + kv) dim) width]
    """
    fused = np.concatenate([each.reshape(2, -1, 5) for each in (q, k, v)], axis=1).reshape(20, 5)
    assert_both_ways(text, {"q": q, "k": k, "v": v}, {"qkv": fused})


def test_padding_is_written_as_zeros_and_left_out_whatever_its_length():
    table, text = normal(5, 3), "size vocab = 5\npad spare = -vocab % 4\ne [vocab w] = t [(vocab + spare) w]"
    assert_both_ways(text, {"e": table}, {"t": np.pad(table, [(0, 3), (0, 0)])})
    assert_equal(mapped(text, {"t": np.vstack([table, normal(9, 3)])}, "reverse=true"), {"e": table})


def test_padding_may_be_cut_into_pieces_with_the_rest():
    table, text = normal(5, 3), "pad left e from vocab to 8\nsize rank = 4\ne [(rank rows) w] = {rank}/t [rows w]"
    pieces = {f"{rank}/t": each for rank, each in enumerate(np.split(np.pad(table, [(0, 3), (0, 0)]), 4))}
    assert_both_ways(text, {"e": table}, pieces, "vocab=5")
    for arrays, settings, words in [
        ({"e": table}, "vocab=6", r"'e' has the shape \[5, 3\], but vocab is 6"),
        ({"e": normal(9, 3)}, "vocab=9", "9 rows cannot be padded to 8"),
        (pieces, "vocab=9 reverse=true", r"'e' has the shape \[8, 3\], but vocab is 9"),
        (pieces, "reverse=true", "vocab is not known"),
    ]:
        with pytest.raises(Error, match=words):
            mapped(text, arrays, settings)


def test_layers_are_scanned_in_blocks_with_some_left_over():
    text = """
    size member = 2
    size block = layers // 2
    size rest = layers % 2
    in h.{(block member) + rest}. = scanned/{member}/ [_ block ...]
    in h.{(block member) + rest}. = remainder/{rest}/
      w [a b] = w [b a]
    """
    for count in (1, 4, 5):
        left = {f"h.{layer}.w": normal(2, 3) for layer in range(count)}
        layers = [each.T for each in left.values()]
        right = {f"scanned/{at}/w": np.stack(layers[at : count // 2 * 2 : 2], 1) for at in range(2) if count > 1}
        right |= {"remainder/0/w": layers[-1]} if count % 2 else {}
        assert_both_ways(text, left, right, f"layers={count}")


def test_an_index_may_have_an_offset_and_leading_zeros():
    left = {"a0": normal(2), "a9": normal(2)}
    assert_both_ways("a{n} = b{n + 1:02}", left, {"b01": left["a0"], "b10": left["a9"]})


def test_ranks_are_joined_and_their_replicas_compared():
    text = "size rank = ranks\nw [o (rank part)] = {rank}/w [o part]\nnorm = {rank}/norm  replicated"
    w, norm = normal(2, 6), normal(2)
    right = {
        f"{rank}/{name}": each for rank in range(3) for name, each in (("w", w[:, 2 * rank :][:, :2]), ("norm", norm))
    }
    assert_equal(mapped(text, {"w": w, "norm": norm}, "ranks=3"), right)
    assert_equal(mapped(text, right, "reverse=true"), {"w": w, "norm": norm})
    assert "'2/norm' should be a copy of '0/norm'" in refusal(text, right | {"2/norm": norm + 1}, "reverse=true")
    del right["1/w"]
    assert "there is no '1/w'" in refusal(text, right, "reverse=true")


def test_a_wildcard_takes_only_what_is_left_and_has_its_axes():
    text = """
    spell .{number} = _{number}
    spell . = /
    embed.weight = embed/table
    {m:**}.weight [o i] = {m}/kernel [i o]
    {m:**}.weight [n] = {m}/scale
    """
    left = {"embed.weight": normal(4, 2), "a.0.fc.weight": normal(2, 3), "a.norm.weight": normal(3)}
    embed, fc, norm = left.values()
    assert_both_ways(text, left, {"embed/table": embed, "a_0/fc/kernel": fc.T, "a/norm/scale": norm})


def test_the_rest_keeps_its_names_and_its_containers():
    Path("m.map").write_text("w [a b] = k [b a]\nkeep the rest")
    ckport.save({"w": normal(2, 3), "list": [normal(2), 7], "none": {}}, "source.pkl")
    tree = ckport.load("source.pkl", transforms=["map m.map"])
    assert (tree["k"].shape, tree["list"][1], type(tree["list"]), tree["none"]) == ((3, 2), 7, list, {})


def test_an_alias_is_compared_or_stands_in_for_its_original():
    text, table = "tie left head = embed\nembed = table", normal(3, 2)
    for left in ({"embed": table, "head": table}, {"embed": table, "head": table.copy()}, {"head": table}):
        assert_equal(mapped(text, left), {"table": table})
    assert "'head' should be a copy of 'embed'" in refusal(text, {"embed": table, "head": -table})


def test_a_copy_is_written_and_compared():
    text, table = "embed = table\nembed [v w] = out [w v]  copy", normal(3, 2)
    assert_both_ways(text, {"embed": table}, {"table": table, "out": table.T})
    assert_equal(mapped(text, {"table": table}, "reverse=true"), {"embed": table})
    assert "'out' should be a copy" in refusal(text, {"table": table, "out": -table.T}, "reverse=true")


def test_only_what_is_dropped_is_a_loss():
    Path("m.map").write_text("w = k\nignore left *.mask\ndrop left opt")
    ckport.save({"w": normal(2), "a.mask": normal(2), "opt": {"m": normal(2)}, "epoch": 3}, "source.pkl")
    (loss,) = ckport.convert("source.pkl", "out.safetensors", transforms=["map m.map"]).losses
    assert "'opt/m', 'epoch'" in loss and "mask" not in loss


def test_conditions_and_sizes_come_from_the_config_unless_they_are_set():
    Path("config.json").write_text(json.dumps({"n": 2, "rope": {"kind": "x"}}))
    text, w = 'size h = n\nw [(h d)] = a [h d]  if rope.kind == "x"\nw = b  unless rope.kind == "x"', normal(6)
    assert_equal(mapped(text, {"w": w}, "config=config.json"), {"a": w.reshape(2, 3)})
    assert_equal(mapped(text, {"w": w}, "config=. n=3"), {"a": w.reshape(3, 2)})
    assert_equal(mapped(text, {"w": w}), {"b": w})
    assert "no setting 'm'" in refusal(text, {"w": w}, "m=3")


def test_a_sources_variant_is_found_and_never_guessed():
    text = "option t = false | true\nsize a = 2\nw [a b] = k [b a]  if t\nw [a b] = k  unless t"
    k = normal(3, 2)
    assert_equal(mapped(text, {"k": k}, "reverse=true"), {"w": k.T})
    assert "Add t=false or t=true" in refusal(text, {"k": k[:2]}, "reverse=true")
    assert_equal(mapped(text, {"k": k[:2]}, "reverse=true t=true"), {"w": k[:2].T})


def test_a_template_gives_the_variant_the_sizes_and_the_keys():
    Path("m.map").write_text(
        "option scan = false | true\nsize h\n"
        "in l{n}. = {root:*}/ls/ [n ...]  if scan\nin l{n}. = {root:*}/{n}/  unless scan\n  w [(h d)] = w [h d]"
    )
    ckport.save({"l0.w": normal(6), "l1.w": normal(6)}, "source.pkl")
    for template in ({"net/ls": {"w": normal(2, 3, 2)}}, {"net": {0: {"w": normal(2, 3)}, 1: {"w": normal(2, 3)}}}):
        ckport.save(template, "like.pkl", overwrite=True)
        ckport.convert("source.pkl", "out.pkl", transforms=["map m.map"], like="like.pkl", overwrite=True)
        with ckport.open("out.pkl") as result:
            assert list(result) == list(Checkpoint.from_tree(template))


def test_bfloat16_comes_back_from_arithmetic_with_its_bits():
    left = {"q": normal(50, 40, dtype=ml_dtypes.bfloat16), "big": normal(100, 100, dtype=ml_dtypes.bfloat16)}
    right = {"k": left["q"].astype(np.float32) * np.float32(128**-0.5), "big": left["big"] * 4}
    right["big"] = right["big"].astype(ml_dtypes.bfloat16)
    assert_both_ways("q = k  times 128 ** -0.5\nbig = big  times 4", left, right)


def test_what_cannot_be_undone_is_counted_once_over_all_layers():
    Path("m.map").write_text("n{i} = s{i}  plus 1")
    left = {f"n{layer}": normal(400_000) for layer in range(3)}
    ckport.save(left, "source.pkl")
    inexact = sum(np.count_nonzero((each + 1) - 1 != each) for each in left.values())
    (loss,) = ckport.convert("source.pkl", "out.safetensors", transforms=["map m.map"]).losses
    assert f"{inexact:,} of 1,200,000 elements, in line 1 of m.map" in loss
    with pytest.raises(Error, match="allows no loss"):
        ckport.convert("source.pkl", "strict.safetensors", transforms=["map m.map"], strict=True)


def test_a_mapped_checkpoint_pickles_as_recipes():
    Path("m.map").write_text("w [a b] = k [b a]  times 3")
    ckport.save({"w": (w := normal(300, 200))}, "source.safetensors")
    with ckport.open("source.safetensors", transforms=["map m.map"]) as ckpt:
        pickled = pickle.dumps(ckpt["k",])
    assert len(pickled) < 5000 and np.array_equal(pickle.loads(pickled).numpy(), w.T * np.float32(3))


W = {"w": normal(6, 4)}


@pytest.mark.parametrize(
    ("text", "arrays", "words"),
    [
        ("w = k", W | {"b": normal(2)}, "no rule uses 'b'"),
        ("w = k\nb = c", W, "line 2 of m.map (b = c): there is no tensor 'b'"),
        ("w = k\nw = l", W, "'w' is used twice: by line 1 of m.map (w = k) and line 2"),
        ("w = k\nv = k", W | {"v": normal(6, 4)}, "the result's 'k' is made twice"),
        ("size h = 4\nw [(h d) n] = k [h d n]", W, "'w' is float32[6, 4], but the rule"),
        ("size n = 5\nw [m n] = k", W, "expects [6, 5]; n is 5 (from 5)"),
        ("w [a] = k", W, "'w' is float32[6, 4]"),
        ("size h = heads\nw [(h d) n] = k [h d n]", W, "config with heads, or add heads=N"),
        ("size a = 2\nw [(a + b) n] = k [a n]", W, "no rule uses the part 'b' of 'w'"),
        ("size b = 2\nw [a n] = k [(a + b) n]", W, "no rule fills the part 'b' of the result's 'k'"),
        ("w{i} [n] = k [i n]", {"w0": normal(2), "w2": normal(2)}, "there is no 'w1'"),
        ("w{i} [n] = k [i n]", {"w0": normal(2), "w1": normal(3)}, "'w1' is float32[3]"),
        ("w{i} [n] = k [i n]", {"w0": normal(2), "w1": normal(2, dtype="f2")}, "cast them first"),
        ("size i = 1\nw{i} = k{i}", {"w0": normal(2), "w1": normal(2)}, "there is a 'w1', but i is 1"),
        ("size i = 2\nw{i} = k{i}", {"w0": normal(2)}, "there is no 'w1'"),
        ("size n\nw [m n] = k [m]", W, "only one side has the axis 'n', but n is 4"),
        ("{p:*}/w = k", {"a/w": normal(2), "b/w": normal(2)}, "'a/w' and 'b/w' would become the same"),
        ("w = k\nkeep the rest", W | {"k": normal(2)}, "'k' keeps its name"),
        ("k = w", W, "write reverse=true"),
        ("w = k  times 0", W, "cannot be undone"),
        ("w = k  times 2", {"w": np.arange(3)}, "no arithmetic on int64[3]"),
        ("w [a b] = k [a c]", W, "in line 1 of m.map (w [a b] = k [a c]), the axis 'b' is only on the left"),
        ("w [a a] = k", W, "the axis 'a' twice"),
        ("w [a (b = k", W, "bracket is not closed"),
        ("w{i} = k", W, "add `replicated`"),
        ("w = k  optinal", W, "Did you mean 'optional'?"),
        ("ignor left x\nw = k", W, "Did you mean 'ignore'?"),
        ("in a = b\nw = k", W, "has no block"),
        ("version 2\nw = k", W, "Upgrade ckport"),
        ("w = k\n? v = l", W, "unresolved choices, from line 2"),
        ("include m.map", W, "includes itself"),
        ("include ../other.map", W, "line 1 of m.map"),
        ("w = k  if __import__('os')", W, "cannot have '__import__"),
        ("size a = 9 ** 9 ** 9\nw [a b] = k", W, "has no value"),
        ("# nothing", W, "has no rules"),
    ],
)
def test_what_is_not_whole_is_refused(text, arrays, words):
    assert words in refusal(text, arrays)


TEXT = "# Gewichte für alle\nin a. = b/  # prefixes\n\tw [x, y] = k [y, x]\n\n\tsize = size\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode("cp1252"),
        TEXT.replace("\t", "    ").replace("\n", "  \n").rstrip().encode(),
        TEXT.replace(" = ", "=").replace(" [", "[").encode(),
        TEXT.replace(" ", "\xa0").encode(),
        TEXT.replace("\tsize", "\t size").encode(),
    ],
)
def test_a_file_may_be_saved_as_people_save_it(content):
    assert_equal(mapped(content, {"a.w": W["w"], "a.size": W["w"]}), {"b/k": W["w"].T, "b/size": W["w"]})


def test_any_name_can_be_quoted():
    draw = random.Random(0)
    names = {"".join(draw.choices("ab{}[]=#?*\\\"' |:é", k=draw.randint(1, 6))) for _ in range(300)} | {"in", "if"}
    left = {name: normal(1) for name in sorted(names)}
    text = "\n".join(f"{quoted(name)} = k{number}" for number, name in enumerate(left))
    assert_both_ways(text, left, {f"k{number}": each for number, each in enumerate(left.values())})


@pytest.mark.parametrize("seed", range(40))
def test_a_random_rule_moves_each_element_where_numpy_does(seed):
    draw = random.Random(seed)
    sizes = {name: draw.randint(1, 4) for name in "abcde"}
    elements = np.arange(np.prod(list(sizes.values())), dtype=np.int32).reshape(list(sizes.values()))

    def side(stem):
        order = draw.sample(list(sizes), 5)
        cuts = sorted(draw.sample(range(1, 5), draw.randint(0, 4)))
        groups = [order[start:stop] for start, stop in zip([0, *cuts], [*cuts, 5], strict=True)]
        spelt = draw.randint(0, len(groups))
        shape = [int(np.prod([sizes[name] for name in group])) for group in groups]
        whole = elements.transpose([list(sizes).index(name) for name in order]).reshape(shape)
        arrays = {stem + "".join(f".{i}" for i in at): np.array(whole[at]) for at in np.ndindex(*shape[:spelt])}
        name = stem + "".join(f".{{{' '.join(group)}}}" for group in groups[:spelt])
        return f"{name} [{' '.join('(' + ' '.join(group) + ')' for group in groups[spelt:])}]", arrays

    (left_view, left), (right_view, right) = side("l"), side("r")
    definitions = "".join(f"size {name} = {size}\n" for name, size in sizes.items())
    assert_both_ways(f"{definitions}{left_view} = {right_view}", left, right)


NEEDY = """
size layer = layers
need left block.{layer}.{part:w|b}
need left head.w head.b    optional
spell . = /
{module:**} = {module}
"""


@pytest.mark.parametrize(
    ("names", "settings", "complaint"),
    [
        ("block.0.w block.0.b block.1.w", "", "line 3.*no 'block.1.b'"),
        ("block.1.w block.1.b", "", "no 'block.0.w'"),
        ("block.0.w block.0.b", "layers=2", r"no 'block.1.w'; layer is 2 \(from layers\)"),
        ("block.0.w block.0.b block.1.w block.1.b", "layers=1", "a 'block.1.w'; layer is 1"),
        ("block.0.w block.0.b head.w", "", "no 'head.b'"),
        ("head.w head.b", "", "no 'block.0.w'"),
    ],
)
def test_a_needed_tensor_is_missed_in_the_source_and_in_the_result(names, settings, complaint):
    with pytest.raises(Error, match=complaint):
        mapped(NEEDY, {name: normal(2) for name in names.split()}, settings)
    with pytest.raises(Error, match=complaint):
        mapped(NEEDY, {name.replace(".", "/"): normal(2) for name in names.split()}, f"{settings} reverse=true")


def test_optional_needs_may_all_be_lacking():
    w, b = normal(2), normal(3)
    assert_both_ways(NEEDY, {"block.0.w": w, "block.0.b": b}, {"block/0/w": w, "block/0/b": b}, "layers=1")


def test_a_name_that_is_not_utf8_is_refused_and_not_garbled():
    message = refusal("w = café".encode("cp1252"), {"w": normal(2)})
    assert "line 1" in message and "UTF-8" in message


def test_each_checkpoint_that_a_program_reads_warns_of_its_own_rounding():
    for _ in range(2):
        with pytest.warns(ckport.Note, match="cannot be undone"):
            mapped("w = k  times 0.3", {"w": normal(1000)})
