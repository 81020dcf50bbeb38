"""`like` lists all that does not fit, forgives what formats do to containers, and returns the template's classes."""

import dataclasses
import pickle
from collections import OrderedDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckport
from ckport import Checkpoint, Data, Tensor
from support import bits, floats, registry_with

Moments = namedtuple("Moments", "count mu")
Nothing = namedtuple("Nothing", "")


@pytest.fixture
def load(tmp_path):
    def through(tree, like, suffix="msgpack"):
        ckport.save(tree, tmp_path / f"a.{suffix}", overwrite=True)
        return ckport.load(tmp_path / f"a.{suffix}", like=like)

    return through


def test_every_misfit_is_listed_and_nothing_is_written(tmp_path, cli):
    ours = {"enc.wieght": floats(2), "dec.wieght": floats(2), "q": floats(2, 3), "k": floats(3, 2), "n": floats(1)}
    theirs = {"enc.weight": floats(2), "dec.weight": floats(2), "q": floats(3, 2), "k": floats(2, 3), "n": np.ones(1)}
    save_file(ours, tmp_path / "a")
    save_file(theirs, tmp_path / "ref")
    status, _, err = cli("convert", tmp_path / "a", tmp_path / "out.msgpack", "--like", tmp_path / "ref")
    first, *lines = err.splitlines()
    assert status == 2 and not (tmp_path / "out.msgpack").exists()
    assert f"{tmp_path / 'ref'}: 2 missing, 2 unexpected, 2 of the wrong shape, 1 of the wrong dtype" in first
    assert [line.strip() for line in lines] == [
        "missing: 'dec.weight' (float32[2]); the best match is 'dec.wieght'",
        "missing: 'enc.weight' (float32[2]); the best match is 'enc.wieght'",
        "unexpected: 'dec.wieght' (float32[2]); the best match is 'dec.weight'",
        "unexpected: 'enc.wieght' (float32[2]); the best match is 'enc.weight'",
        "wrong shape: 'k' is float32[3, 2], not float32[2, 3]; the nearest name that has that is 'q'",
        "wrong shape: 'q' is float32[2, 3], not float32[3, 2]; the nearest name that has that is 'k'",
        "wrong dtype: 'n' is float32[1], not float64[1]",
    ]
    assert cli("convert", tmp_path / "a", tmp_path / "out.msgpack", "--like", tmp_path / "a").status == 0


def misfits(tmp_path, ours, theirs, **options):
    def empty(shapes):
        return Checkpoint({(name,): Tensor("uint8", s, Data.of(bytes(np.prod(s)))) for name, s in shapes.items()})

    save_file({}, tmp_path / "a")
    with pytest.raises(ckport.Error, match="does not fit") as caught:
        ckport.load(tmp_path / "a", transforms=[lambda _: empty(ours)], like=empty(theirs), **options)
    return list(caught.value.details)


def test_very_many_layers_are_one_line(tmp_path):
    ours, theirs = ({f"block_{n}.{leaf}": [0] for n in range(20_000)} for leaf in ("weight", "kernel"))
    line = "missing: 'block_{0..19999}.kernel' (uint8[0]); the best match is 'block_{0..19999}.weight'"
    assert misfits(tmp_path, ours, theirs)[:-1] == [line]


def test_the_nearest_name_is_found_among_very_many_that_do_not_fold(tmp_path):
    ours, theirs = ({f"fc{n}.{leaf}": [0] for n in range(20_000)} for leaf in ("weight", "kernel"))
    lines = misfits(tmp_path, ours, theirs)
    assert "missing: 'fc77.kernel' (uint8[0]); the nearest name is 'fc77.weight'" in lines
    assert "missing: 19,900 more" in lines


#: A layer of Llama: the names in Transformers, Meta's code and MaxText, and torch's shape.
LLAMA = [
    ("self_attn.q_proj", "attention.wq", "self_attention.query", [8, 8]),
    ("self_attn.k_proj", "attention.wk", "self_attention.key", [4, 8]),
    ("self_attn.v_proj", "attention.wv", "self_attention.value", [4, 8]),
    ("self_attn.o_proj", "attention.wo", "self_attention.out", [8, 8]),
    ("mlp.gate_proj", "feed_forward.w1", "mlp.wi_0", [12, 8]),
    ("mlp.up_proj", "feed_forward.w3", "mlp.wi_1", [12, 8]),
    ("mlp.down_proj", "feed_forward.w2", "mlp.wo", [8, 12]),
    ("input_layernorm", "attention_norm", "pre_self_attention_layer_norm", [8]),
    ("post_attention_layernorm", "ffn_norm", "post_self_attention_layer_norm", [8]),
]


def test_each_tensor_of_a_llama_layer_is_matched_and_layers_are_folded(tmp_path):
    ours = {f"model.layers.{n}.{name}.weight": shape for n in range(30) for name, _, _, shape in LLAMA}
    meta = {f"layers.{n}.{name}.weight": shape for n in range(30) for _, name, _, shape in LLAMA[::-1]}
    stacked = {f"layers.{name}.kernel": [30, *shape[::-1]] for _, _, name, shape in LLAMA[::-1]}
    for theirs, column, pattern in ((meta, 1, "layers.{{0..29}}.{}.weight"), (stacked, 2, "layers.{}.kernel")):
        lines = misfits(tmp_path, ours, theirs)
        assert len(lines) == 18
        assert {tuple(line.split("'")[1::2]) for line in lines[:9]} == {
            (pattern.format(row[column]), f"model.layers.{{0..29}}.{row[0]}.weight") for row in LLAMA
        }


def test_a_fused_tensor_is_matched_with_its_parts(tmp_path):
    lines = misfits(tmp_path, {"attn.q.w": [8, 8], "attn.k.w": [4, 8], "attn.v.w": [4, 8]}, {"attn.qkv.w": [16, 8]})
    assert lines[0] == "missing: 'attn.qkv.w' (uint8[16, 8]); the best match is 'attn.q.w', 'attn.k.w', 'attn.v.w'"


def test_a_plugins_matcher_comes_first(tmp_path):
    class Crosswise:
        @ckport.hookimpl
        def ckport_register(self, registry):
            registry.add_matcher("crosswise", lambda ours, theirs: zip(ours, reversed(theirs), strict=True))

    lines = misfits(tmp_path, {"a1": [1], "b1": [2]}, {"a2": [1], "b2": [2]}, registry=ckport.Registry([Crosswise()]))
    assert lines[0] == "missing: 'a2' (uint8[1]); the best match is 'b1'"


@pytest.mark.parametrize("flat_is_ours, transform", [(True, "split"), (False, "join")])
def test_joined_names_are_not_split_unasked(load, flat_is_ours, transform):
    trees = [{"a": {"w": floats(2)}}, {"a.w": floats(2)}]
    with pytest.raises(ckport.Error, match=f"apply the transform '{transform} .'"):
        load(trees[flat_is_ours], trees[not flat_is_ours])


@pytest.mark.parametrize("suffix", ["msgpack", "safetensors", "pkl", "pt", "npz", "orbax"])
def test_the_classes_of_the_template_come_back(load, suffix):
    @dataclasses.dataclass(frozen=True)
    class State:
        step: int
        slots: tuple
        table: dict

    def make(n):
        slots = (Moments(np.int32(n), [floats(2, seed=n)]), Nothing(), None)
        table = OrderedDict({3: defaultdict(list, a=n / 2), (1, 2): MappingProxyType({"f": len, "tags": {n}})})
        return State(n, slots, table)

    template = make(0)
    assert repr(load(make(5), template, suffix)) == repr(make(5))
    assert repr(template) == repr(make(0))


@pytest.mark.parametrize("ours", [{}, {"e": None}, {"e": {}}, {"e": [(), None]}, {"other": {}}])
@pytest.mark.parametrize("theirs", [Nothing(), None, {}, ((), ())])
def test_what_holds_nothing_fits_what_holds_nothing(load, ours, theirs):
    assert repr(load({"n": 1, **ours}, {"n": 0, "e": theirs})) == repr({"n": 1, "e": theirs})


def test_fields_and_positions_stand_for_each_other(load):
    assert load([1, 2], Moments(0, 0)) == Moments(1, 2)
    assert load({"mu": 2, "count": 1}, Moments(0, 0)) == Moments(1, 2)
    assert load(Moments(1, 2), [0, 0], "safetensors") == [1, 2]


@pytest.mark.parametrize(
    "ours, theirs, result",
    [
        (np.int32(7), 0, 7),
        (7, np.int32(0), np.int32(7)),
        (0.5, np.zeros((), np.float32), np.array(0.5, np.float32)),
        (np.float32("nan"), 0.0, float("nan")),
        (0.1, 0, 0.1),
        (True, None, True),
        (None, 3, None),
    ],
)
def test_scalars_and_values_stand_for_each_other(load, ours, theirs, result):
    assert repr(load({"x": ours}, {"x": theirs})["x"]) == repr(result)


@pytest.mark.parametrize(
    "ours, theirs, misfit",
    [
        (2**40, np.int32(0), "wrong dtype"),
        (0.1, np.float32(0), "wrong dtype"),
        (2.5, np.int32(0), "wrong dtype"),
        (np.float32(2.5), 0, "wrong dtype"),
        (np.int64(2**53 + 1), 0.0, "wrong dtype"),
        (np.int64(1), np.int32(0), "wrong dtype"),
        ("3", 0, "wrong dtype"),
        ("3", np.int32(0), "wrong dtype"),
        (1, np.ones(1, int), "wrong shape"),
        (floats(2), None, "unexpected"),
        ({"w": floats(2)}, {}, "unexpected"),
        ({"epoch": 1}, {}, "unexpected"),
        (None, floats(2), "missing"),
        ({}, {"step": 0}, "missing"),
        (floats(2), {"value": floats(2)}, "missing"),
    ],
)
def test_what_would_change_or_lose_a_value_does_not_fit(load, ours, theirs, misfit):
    with pytest.raises(ckport.Error, match=f"{misfit}: 'x"):
        load({"x": ours}, {"x": theirs})


def test_arrays_share_memory_only_where_the_template_does(load):
    w = floats(3)
    apart = load([w, w], [floats(3), floats(3)], "safetensors")
    assert bits(apart[0]) == bits(apart[1]) == bits(w) and not np.shares_memory(*apart)
    assert np.shares_memory(*load([w, w], [w, w], "safetensors"))
    assert bits(load([w, -w], [w, w], "safetensors")[1]) == bits(-w)


def test_a_result_is_written_in_the_shape_of_an_nnx_template(tmp_path):
    import orbax.checkpoint as ocp
    from flax import nnx

    state = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    ckport.save({"kernel": np.ones((2, 3), "f4"), "bias": np.ones(3, "f4")}, tmp_path / "in.npz")
    ckport.convert(tmp_path / "in.npz", tmp_path / "run", dst_format="orbax step=0", like=state, strict=True)
    restored = ocp.CheckpointManager(tmp_path / "run").restore(0, args=ocp.args.StandardRestore(state))
    assert restored["kernel"][...].sum() == 6


def test_what_a_template_forgives_is_written_as_it_has_it(tmp_path):
    w = np.ones(2, "f4")
    ckport.save({"layers": {"0": w, "1": w + 1}, "step": 3, "spare": None}, tmp_path / "in.pkl")
    template = {"layers": [w, w + 0], "step": np.int32(0), "state": ()}
    ckport.convert(tmp_path / "in.pkl", tmp_path / "out.pkl", like=template)
    found = pickle.loads((tmp_path / "out.pkl").read_bytes())
    assert (found.keys(), type(found["layers"]), found["state"]) == (template.keys(), list, ())
    assert (found["step"].dtype, found["step"], found["layers"][1][0]) == ("int32", 3, 2)


def test_a_plugins_own_option_called_names_is_not_set_for_a_template(tmp_path):
    class Chosen(ckport.Format):
        def read(self, source, *, names: tuple[str, ...] = ("w",)):
            return Checkpoint({name: floats(2) for name in names})

    (tmp_path / "a.chosen").write_text("weights")
    registry = registry_with(lambda registry: registry.add_format("chosen", Chosen, suffixes=[".chosen"]))
    with pytest.raises(ckport.Error, match="1 missing, 5 unexpected"):
        ckport.load({letter: floats(2) for letter in "model"}, like=tmp_path / "a.chosen", registry=registry)
