"""`ckport map` marks all that it cannot know, is right about the rest, and writes a map that runs."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckport
import drafts
from drafts import SIZES, Style, counted, drafted, measure, settled, stored, weights
from support import CORPUS, bits, blocks, floats

pytestmark = pytest.mark.usefixtures("here")


def arrays(shapes):
    return {name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def choices(text):
    return [line.strip()[2:] for line in text.splitlines() if line.strip().startswith("?")]


def draft_of(source, template, *options):
    ckport.save(source, "source.pkl", overwrite=True)
    ckport.save(template, "template.pkl", overwrite=True)
    return drafted("source.pkl", "template.pkl", *options)


def ported(text, tmp_path, source="source.pkl", like="template.pkl", options=""):
    (tmp_path / "a.map").write_text(settled(text))
    with ckport.open(like) as template:
        tree = template.to_tree(convert=ckport.Tensor.numpy)
    return ckport.load(source, transforms=[f"map a.map {options}"], like=tree)


@pytest.mark.parametrize("file", sorted(CORPUS.glob("namings/*/expected-to-hf.json")), ids=lambda f: f.parent.name)
def test_no_tensor_of_a_real_naming_is_paired_wrongly(file, tmp_path):
    counts = counted(drafts.measure_case(file, tmp_path))
    assert counts["wrong"] == 0 and counts["right"] + counts["good"] > counts.total() / 2
    assert counted(drafts.measure_way_back(file, tmp_path))["wrong"] == 0


@pytest.mark.parametrize("seed", [*range(8), 28, 368, 407, 960])
def test_no_tensor_of_a_generated_model_is_paired_wrongly(seed, tmp_path):
    assert counted(measure(*drafts.drawn(seed), tmp_path))["wrong"] == 0


@pytest.mark.parametrize(
    "sizes, theirs",
    [
        ("all square", Style("trees", "flax", stacked=1)),
        ("all different", Style("maxtext", "heads", stacked=1)),
        ("square attention", Style("gguf", qkv="by heads", mlp=("up", "gate"), first_layer=1)),
        ("one key head", Style("linen", "heads", qkv="fused")),
    ],
)
def test_equal_values_settle_everything(sizes, theirs, tmp_path):
    model = weights(SIZES[sizes], biased="qkv", tied=True)
    sides = [stored(model, SIZES[sizes], style) for style in (Style("transformers"), theirs)]
    for source, truth in (sides, sides[::-1]):
        assert set(measure(source, truth, tmp_path, same_values=True).values()) == {"right"}


def test_a_cast_copy_counts_as_equal_and_values_can_be_left_unread():
    source = arrays({"a": (6, 6), "b": (6, 6)})
    template = {"x": source["b"].T.astype("f2"), "y": source["a"].astype("f2")}
    text = draft_of(source, template)
    assert "\na = y\nb [rows columns] = x [columns rows]" in text and "-t 'cast float16'" in text
    assert len(choices(draft_of(source, template, "--no-values"))) == 2


def test_layers_that_are_stacked_in_another_order_are_doubted():
    layers = floats(12, 3, 5)
    source = {f"layers.{n}.fc.weight": layers[n] for n in range(12)}
    text = draft_of(source, {"layers.fc.weight": layers[sorted(range(12), key=str)]})
    assert len(choices(text)) == 1 and "Some values of the two checkpoints are equal, but not" in text


def test_a_draft_is_refused_until_it_is_settled_and_then_runs_both_ways(cli, tmp_path):
    model = weights(sizes := (50, 24, 3, 4, 2, 6, 40))
    source, truth = (stored(model, sizes, each) for each in (Style("transformers"), Style("litgpt", "heads", 0)))
    save_file(source, "source.safetensors")
    save_file({name: np.zeros_like(array) for name, array in truth.items()}, "template.safetensors")
    status, text, err = cli("map", "source.safetensors", "template.safetensors")
    assert status == 0 and f"Resolve the {len(choices(text))} lines" in err
    assert "in model.layers.{layer}. = transformer.h.\n" in text
    assert (
        "  self_attn.v_proj.weight [(kv_heads head_dim) width] = attn.v.kernel [layer width kv_heads head_dim]" in text
    )
    assert {"input_layernorm.weight", "self_attn.o_proj.weight"} <= {line.split()[0] for line in choices(text)}
    words = "convert", "source.safetensors", "out.safetensors", "-t", "map a.map", "--like", "template.safetensors"
    (tmp_path / "a.map").write_text(text)
    assert "unresolved choices" in cli(*words).err
    (tmp_path / "a.map").write_text(settled(text))
    assert cli(*words).status == 0
    assert {name: bits(array) for name, array in load_file("out.safetensors").items()} == {
        name: bits(array) for name, array in truth.items()
    }
    assert not ckport.diff("out.safetensors", "source.safetensors", transforms=["map a.map reverse=true"])


def test_the_page_shows_what_is_drafted(cli):
    case = CORPUS / "namings/maxtext-llama-scanned"
    ckport.convert(case / "checkpoints/0/items", "hf.npz", transforms=[f"port hf config='{case}'"])
    np.savez("fresh.npz", **drafts.fresh({name: array.shape for name, array in np.load("hf.npz").items()}))
    _, text, err = cli("map", case / "checkpoints/0/items", "fresh.npz")
    summary, excerpt, _ = blocks("docs/drafting-maps.md", "text")
    assert err.strip() == summary.strip() and set(excerpt.splitlines()) <= set(text.splitlines())


def test_an_alternative_is_a_rule_that_runs(tmp_path):
    model = weights(sizes := SIZES["all different"])
    source, truth = (stored(model, sizes, each) for each in (Style("transformers"), Style("meta", "heads")))
    lines = draft_of(source, drafts.fresh({name: array.shape for name, array in truth.items()})).splitlines()
    for at in [at for at, line in enumerate(lines) if line.startswith(("  ? self_attn.q", "  ? self_attn.k"))]:
        lines[at] = lines[at + 1].replace("#   or ", "")
    result = ported("\n".join(lines), tmp_path)
    assert all(bits(result[name]) == bits(truth[name]) for name in truth)


def test_a_square_matrix_of_one_name_is_certain_only_if_no_other_is_transposed():
    source = arrays({"attn.c_attn.weight": (4, 12), "attn.c_proj.weight": (4, 4), "wpe.weight": (9, 4)})
    for shape, expected in (((4, 12), 0), ((12, 4), 1)):
        text = draft_of(
            source, drafts.fresh({**{n: array.shape for n, array in source.items()}, "attn.c_attn.weight": shape})
        )
        assert len(choices(text)) == expected
    assert choices(text) == ["attn.c_proj.weight [rows columns] = attn.c_proj.weight [columns rows]"]


def test_a_models_output_is_not_taken_for_a_layers():
    source = arrays({"output.weight": (8, 4), "layers.0.w2.weight": (4, 8)})
    assert len(choices(draft_of(source, drafts.fresh({"head/kernel": (4, 8), "layers/down/kernel": (1, 8, 4)})))) == 2


def test_a_flattened_or_transposed_convolution_is_a_choice(tmp_path):
    source = arrays({"conv.weight": (5, 2, 3, 3), "up.weight": (7, 6, 3, 3), "fc.weight": (11, 20), "fc.bias": (11,)})
    template = {"Conv_0/kernel": (3, 3, 2, 5), "Deconv_0/kernel": (3, 3, 7, 6), "Dense_0/kernel": (20, 11)}
    text = draft_of(source, drafts.fresh({**template, "Dense_0/bias": (11,)}))
    assert [line.split()[0] for line in choices(text)] == ["up.weight", "fc.weight"]
    assert "(channels positions)" in text
    assert bits(ported(text, tmp_path)["Conv_0/kernel"]) == bits(source["conv.weight"].transpose(2, 3, 1, 0))


def test_layers_that_only_one_side_lists_are_paired_in_order(tmp_path):
    source = arrays({f"net.{n}.{leaf}": s for n in (0, 2, 4) for leaf, s in (("weight", (4, 4)), ("bias", (4,)))})
    shapes = {f"fc{n}.{leaf}": s for n in (3, 1, 2) for leaf, s in (("weight", (4, 4)), ("bias", (4,)))}
    text = draft_of(source, drafts.fresh(shapes))
    result = ported(text, tmp_path)
    assert len(choices(text)) == 6
    assert all(bits(result[name]) == bits(source[f"net.{2 * int(name[2]) - 2}{name[3:]}"]) for name in shapes)


@pytest.mark.parametrize("same_values", [False, True])
def test_tensor_parallel_pieces_are_joined_and_cut(same_values, tmp_path):
    whole = arrays({"wi.weight": (12, 5), "wo.weight": (7, 12), "norm.weight": (5,)})
    ranks = {f"{rank}/norm.weight": whole["norm.weight"] for rank in range(2)}
    for axis, name in enumerate(["wi.weight", "wo.weight"]):
        ranks |= {f"{rank}/{name}": piece for rank, piece in enumerate(np.split(whole[name], 2, axis))}
    for source, truth in ((ranks, whole), (whole, ranks)):
        assert set(measure(source, truth, tmp_path, same_values=same_values).values()) == {"right"}


def test_what_only_one_side_has_is_named(tmp_path):
    table = floats(9, 4)
    source = {"params": {"embed": table, "extra": floats(3)}, "opt_state": [{"mu": {"embed": table + 1}}], "step": 7}
    source["params"]["rotary.inv_freq"] = floats(2)
    text = draft_of(source, {"wte.weight": floats(9, 4, seed=1), "lm_head.weight": floats(9, 4, seed=2)})
    assert "\ndrop left opt_state\n" in text and "\nignore left *.inv_freq\n" in text
    assert "drop left params/extra  # float32[3]" in choices(text)
    assert "params/embed = lm_head.weight copy" in choices(text)
    assert {bits(array) for array in ported(text, tmp_path).values()} == {bits(table)}


def test_ties_need_no_choice(tmp_path):
    table, other = floats(9, 4), floats(9, 4, seed=1)
    for source, template in (
        ({"wte.weight": table, "lm_head.weight": table}, {"embed.embedding": other}),
        ({"embed.embedding": table}, {"wte.weight": other, "lm_head.weight": other}),
    ):
        text = draft_of(source, template)
        assert not choices(text) and set(map(bits, ported(text, tmp_path).values())) == {bits(table)}


def test_a_padded_vocabulary_is_a_choice(tmp_path):
    table = floats(9, 4)
    text = draft_of({"wte.weight": table}, {"embed.embedding": floats(12, 4, seed=1)})
    assert len(choices(text)) == 1
    assert bits(ported(text, tmp_path)["embed.embedding"]) == bits(np.pad(table, ((0, 3), (0, 0))))


@pytest.mark.parametrize(
    "name", ["a b", "a=b", "x[0]", "{x}", "#a", "?a", 'a"b', "a'b", "a\\b", "a*", "in", "größe", "a #b"]
)
def test_any_name_can_be_written(name, tmp_path):
    for pattern in ("{}", "layers.0.{}", "{}.layers.0.w"):
        names = sorted({pattern.replace("0", n).format(name) for n in "01"})
        source = arrays(dict.fromkeys(names, (2, 3)) | {"other": (5,)})
        template = {f"my {each}": array.T + 7 for each, array in source.items()}
        result = ported(draft_of(source, template), tmp_path)
        assert all(bits(result[f"my {each}"]) == bits(array.T) for each, array in source.items())


def test_a_checkpoint_without_tensors_is_refused(cli):
    ckport.save({"step": 1}, "a.pkl")
    status, out, err = cli("map", "a.pkl", "a.pkl")
    assert (status, out) == (2, "") and "cannot map a.pkl: it has no tensors" in err
