"""`port` gives what each naming's own library has run with the right logits, and reads its variants."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckport
from ported_models import PORTS, digest, port, save_model
from support import CORPUS, bits

HERE = Path(__file__).parent
ACCEPTED = json.loads((HERE / "accepted.json").read_text())
MEGATRON = HERE / "megatron"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the directory of one of `ported_models.MODELS`."""
    root = tmp_path_factory.mktemp("models")

    def directory(name):
        if not (root / name).exists():
            save_model(name, root / name)
        return root / name

    return directory


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(model):
    return load_file(Path(model, "model.safetensors"))


def read(source, *transforms, **options):
    with ckport.open(source, transforms=transforms, **options) as ckpt:
        return {"/".join(map(str, path)): tensor.numpy() for path, tensor in ckpt.tensors.items()}


def to_hugging_face(source, config):
    """The result's tensors, and the losses."""
    if isinstance(source, dict):
        ckport.save(source, source := "source.pkl", overwrite=True)
    report = ckport.convert(source, "again/", transforms=[f"port hf config='{config}'"], overwrite=True)
    return weights("again"), " ".join(report.losses)


def changed(model, tensors, **settings):
    """A model with other tensors and settings."""
    Path("changed").mkdir()
    save_file(tensors, "changed/model.safetensors")
    Path("changed/config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | settings))
    return "changed"


def assert_equal(found, expected):
    assert {name: bits(each) for name, each in found.items()} == {name: bits(each) for name, each in expected.items()}


@pytest.mark.parametrize("case", PORTS)
def test_a_port_is_what_its_library_accepted_and_comes_back(case, saved, tmp_path):
    model = saved(case.split()[0])
    ported = port(case, model, tmp_path)
    assert digest(ported) == ACCEPTED[case]["digest"]
    (found, _), expected = to_hugging_face(ported, model), weights(model)
    if case.startswith("gemma") and "maxtext" in case:  # its scales are no powers of two
        for name in [name for name in expected if "embed_tokens" in name or "q_proj.weight" in name]:
            np.testing.assert_allclose(found.pop(name), expected.pop(name), rtol=2e-7)
    assert_equal(found, expected)


@pytest.mark.parametrize("source", ["distributed", "iter_0000010"])
def test_transformers_gives_megatrons_logits(source):
    import torch
    import transformers

    _, losses = to_hugging_face(MEGATRON / source, MEGATRON)
    assert "padding" in losses and "_extra_state" not in losses
    model, io = transformers.AutoModelForCausalLM.from_pretrained("again"), np.load(MEGATRON / "io.npz")
    logits = model(torch.tensor(io["ids"])).logits.detach()
    np.testing.assert_allclose(logits, io["logits"][..., : model.config.vocab_size], atol=5e-5)


def test_megatrons_ranks_come_back_with_zeros_for_padding():
    to_hugging_face(MEGATRON / "distributed", MEGATRON)
    expected = read(MEGATRON / "iter_0000010", "select */model")
    for name in ("embedding.word_embeddings", "output_layer"):
        expected[f"1/model/{name}.weight"] = expected[f"1/model/{name}.weight"] * (np.arange(16, 32) < 25)[:, None] + 0
    settings = "ranks=2 transformer_engine=false make_vocab_size_divisible_by=8"
    assert_equal(read("again", f"port megatron {settings}"), expected)


def test_each_stage_of_megatrons_pipeline_counts_its_layers_from_zero():
    expected, _ = to_hugging_face(MEGATRON / "distributed", MEGATRON)
    for rank in range(2):
        stages = [{}, {}]
        for name, array in read(MEGATRON / "iter_0000010", f"subtree {rank}/model").items():
            is_first = name.startswith(("embedding", "decoder.layers.0"))
            stages[0 if is_first else 1][name.replace("layers.1", "layers.0")] = array
        for stage, tensors in enumerate(stages):
            ckport.save({"model": tensors}, f"piped/mp_rank_{rank:02}_{stage:03}/model_optim_rng.pt")
    assert_equal(to_hugging_face("piped", MEGATRON)[0], expected)
    assert read("again", "port megatron ranks=2 stages=2 transformer_engine=false").keys() == read("piped").keys()


def test_nemos_prefix_and_the_optimizers_state_do_not_matter():
    expected, _ = to_hugging_face(MEGATRON / "distributed", MEGATRON)
    tensors = read(MEGATRON / "distributed")
    prefixes = ("module.", "optimizer.state.exp_avg.module.")
    found, losses = to_hugging_face({a + b: tensors[b] for a in prefixes for b in tensors}, MEGATRON)
    assert_equal(found, expected)
    assert "exp_avg" in losses


def metas_files(tensors, ranks, embedding_axis):
    """As Meta's releases are cut, for a head size of 16."""
    words = {
        "model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn.": "attention.w",
        "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp.gate": "feed_forward.w1",
        "mlp.down": "feed_forward.w2", "mlp.up": "feed_forward.w3", "_proj": "",
    }  # fmt: skip
    files = [{} for _ in range(ranks)]
    for name, array in {"lm_head.weight": tensors["model.embed_tokens.weight"], **tensors}.items():
        for old, new in words.items():
            name = name.replace(old, new)
        part = name.split(".")[-2]
        if part in ("wq", "wk"):
            array = array.reshape(-1, 2, 8, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        axis = {"wo": 1, "w2": 1, "tok_embeddings": embedding_axis}.get(part, 0)
        for rank, file in enumerate(files):
            file[name] = np.array(array if array.ndim == 1 else np.split(array, ranks, axis)[rank])
    return files


@pytest.mark.parametrize(
    ("name", "ranks", "embedding_axis"),
    [("llama", 1, 0), ("llama3.2", 1, 0), ("llama-wide", 4, 0), ("llama-wide", 8, 1)],
)
def test_metas_files_are_joined_and_cut_again(name, ranks, embedding_axis, saved):
    model = saved(name)
    for rank, file in enumerate(metas_files(weights(model), ranks, embedding_axis)):
        ckport.save(file, f"original/consolidated.{rank:02}.pth")
    Path("original/params.json").write_text('{"dim": 24}')
    Path("original/tokenizer.model").write_text("IQ== 0\n")
    assert_equal(to_hugging_face("original", model)[0], weights(model))
    assert_equal(read(model, f"port meta ranks={ranks} llama2={embedding_axis == 1}"), read("original"))


@pytest.mark.parametrize("source", ["gguf-llama/model.gguf", "meta-llama2-two-shards/original"])
def test_a_source_that_states_its_sizes_needs_no_config(source):
    source = CORPUS / "namings" / source
    alone = (shutil.copytree if source.is_dir() else shutil.copy)(source, source.name)
    assert_equal(read(alone, "port hf"), read(source, f"port hf config='{source.parent}'"))


@pytest.mark.parametrize("naming", ["maxtext", "gemma"])
@pytest.mark.parametrize(("name", "ours", "theirs"), [("gemma2", 256000, 256128), ("gemma3-no-block", 262208, 262144)])
def test_a_released_gemma_gets_the_vocabulary_of_its_library(naming, name, ours, theirs, saved):
    table = np.zeros((ours, 24), np.float16)
    model = changed(saved(name), weights(saved(name)) | {"model.embed_tokens.weight": table}, vocab_size=ours)
    with ckport.open(model, transforms=[f"port {naming}"]) as ckpt:
        assert [each.shape for each in ckpt.tensors.values() if each.shape[0] > 1000] == [(theirs, 24)]
    with ckport.open(model, transforms=[f"port {naming}", "port hf"]) as ckpt:
        assert ckpt["model.embed_tokens.weight"].shape == (ours, 24)


@pytest.mark.parametrize("naming", ["gemma", "gemma flat=true", "maxtext"])
def test_with_a_text_config_gemmas_vision_tower_is_a_loss(naming, saved):
    model = saved("gemma3-images")
    Path("text.json").write_text(json.dumps(json.loads((model / "config.json").read_text())["text_config"]))
    found, losses = to_hugging_face(read(model, f"port {naming}"), "text.json")
    assert {f"language_model.{name}" for name in found} == {name for name in weights(model) if "language_model" in name}
    assert "has no place for" in losses


def test_gemmas_vision_tower_may_have_the_names_of_its_release(saved):
    model = saved("gemma3-images")
    released = {
        name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights(model).items()
    }
    assert released.keys() != weights(model).keys()
    assert_equal(read(changed(model, released), "port gemma"), read(model, "port gemma"))


@pytest.mark.parametrize(
    ("name", "naming", "root", "slots"),
    [
        ("qwen2", "maxtext", "items/", "items/opt_state/0/mu/"),
        ("gemma2", "gemma", "params/", "opt_state/0/mu/"),
        ("vit", "big_vision", "params/", "opt/1/0/mu/"),
        ("vit", "vit_jax", "opt/target/", "opt/state/param_states/"),
    ],
)
def test_a_trainers_checkpoint_gives_its_weights_and_not_its_slots(name, naming, root, slots, saved):
    tensors = read(saved(name), f"port {naming}")
    state = {root + key: each for key, each in tensors.items()} | {slots + key: -each for key, each in tensors.items()}
    found, losses = to_hugging_face(state, saved(name))
    assert_equal(found, weights(saved(name)))
    assert slots in losses


def test_a_pre_logits_layer_is_the_pooler_of_a_bare_vit_and_has_no_place_in_a_classifier(saved):
    model, kernel = saved("vit"), np.arange(18 * 18, dtype=np.float32).reshape(18, 18)
    tensors = read(model, "port vit_jax") | {"pre_logits/kernel": kernel, "pre_logits/bias": kernel[0]}
    with pytest.raises(ckport.Error, match="no rule uses 'pre_logits/"):
        to_hugging_face(tensors, model)
    found, losses = to_hugging_face(tensors, changed(model, {}, architectures=["ViTModel"]))
    body = {name.removeprefix("vit."): each for name, each in weights(model).items() if name.startswith("vit.")}
    assert_equal(found, body | {"pooler.dense.weight": kernel.T, "pooler.dense.bias": kernel[0]})
    assert "head/kernel" in losses


def test_leaving_out_the_class_tokens_position_is_a_loss(saved):
    with pytest.raises(ckport.Error, match="position_embeddings"):
        ckport.convert(saved("vit"), "vit.npz", transforms=["port big_vision class_position=false"], strict=True)


def test_a_vit_may_give_its_image_size_as_a_list(saved):
    model = saved("vit")
    listed = changed(model, weights(model), image_size=[20, 20])
    assert_equal(read(listed, "port big_vision"), read(model, "port big_vision"))
