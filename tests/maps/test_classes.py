"""Each class that transformers had for Flax and TensorFlow, and those of TF1 and T5X, in both directions.

`classes.json.gz` says where each weight lies in the files that transformers 3.1 to 4.49 saved or, for TF1 and T5X,
loaded to the right logits. The `classes_*` recipes of the corpus made it.
"""

import gzip
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

import ckport
from support import bits

CLASSES = json.loads(gzip.decompress((Path(__file__).parent / "classes.json.gz").read_bytes()))
FILES = [(case, file) for case, listed in CLASSES.items() for file in listed["files"]]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hub_of(case):
    """An untied head has its bias twice."""
    seeds = {name: zlib.crc32(name.replace("decoder.bias", "bias").encode()) for name in CLASSES[case]["hf"]}
    shapes = CLASSES[case]["hf"].items()
    return {name: np.random.default_rng(seeds[name]).random(shape, np.float32) for name, shape in shapes}


def twin_of(case, file):
    hub, listed = hub_of(case), CLASSES[case]["files"][file]
    return {name: hub[source].transpose(axes).reshape(shape) for name, (shape, source, axes) in listed.items()}


def ported(arrays, spec, config, says="", **options):
    """`config` is the content of config.json, or the case that has it. A note must match `says`."""
    Path("config.json").write_text(json.dumps(CLASSES[config]["config"] if isinstance(config, str) else config))
    ckport.save(arrays, "source.pkl", overwrite=True)
    transforms = [f"port {spec} config=."]
    report = ckport.convert("source.pkl", "result.pkl", transforms=transforms, overwrite=True, **options)
    assert re.search(says, "\n".join(map(str, report.notes)))
    with ckport.open("result.pkl") as ckpt:
        return {"/".join(map(str, path)): tensor.numpy() for path, tensor in ckpt.tensors.items()}


def assert_equal(found, expected):
    assert {name: bits(each) for name, each in found.items()} == {name: bits(each) for name, each in expected.items()}


def without(arrays, part):
    return {name: each for name, each in arrays.items() if part not in name}


def pytest_generate_tests(metafunc):
    if metafunc.function is test_both_directions_give_what_transformers_saves:
        metafunc.parametrize(("case", "file"), FILES if metafunc.config.getoption("--thorough") else FILES[::3])


def test_both_directions_give_what_transformers_saves(case, file):
    hub, twin = hub_of(case), twin_of(case, file)
    assert_equal(ported(twin, "hf", case), hub)
    naming, _, variant = file.partition("-")
    if variant:  # only a template leads to what is no longer written
        ckport.save(twin, "like.pkl")
        assert_equal(ported(hub, naming, case, like="like.pkl"), twin)
    else:
        scopes = [f"scope={part}" for name in twin for part in name.split("/") if part.startswith("tf")]
        assert_equal(ported(hub, " ".join([naming, *scopes[:1]]), case), twin)


ONE_OF_EACH = [
    ("BertForPreTraining", "tf1"),
    ("RobertaModel", "flax"),
    ("DistilBertForMaskedLM", "h5"),
    ("GPT2LMHeadModel", "h5"),
    ("T5ForConditionalGeneration", "flax"),
    ("T5EncoderModel-1.1", "t5x"),
    ("ViTForImageClassification", "h5"),
    ("WhisperForConditionalGeneration", "flax"),
    ("LlamaForCausalLM", "flax"),
]


@pytest.mark.parametrize(("case", "file"), ONE_OF_EACH[1::3])
def test_the_tensors_alone_tell_the_map(case, file):
    assert_equal(ported(twin_of(case, file), "hf", {}), hub_of(case))


@pytest.mark.parametrize(("case", "file"), ONE_OF_EACH)
def test_a_model_that_lacks_a_tensor_or_a_layer_is_refused(case, file):
    twin, config = twin_of(case, file), CLASSES[case]["config"]
    in_layers = [name for name, (_, source, _) in CLASSES[case]["files"][file].items() if ".1." in source]
    with pytest.raises(ckport.Error, match=r"no map fits.* no '"):
        ported(without(twin, in_layers[len(in_layers) // 2]), "hf", case)
    deeper = {key: value + 1 for key, value in config.items() if key.endswith(("_layers", "n_layer"))}
    with pytest.raises(ckport.Error, match=r"no map fits.* no '"):
        ported(twin, "hf", config | deeper)


@pytest.mark.parametrize("naming", ["flax", "h5", "tf1"])
def test_the_first_files_of_bert_have_other_norms_and_more_tensors(naming):
    hub = hub_of(case := "BertForPreTraining")
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): hub[name] for name in hub}
    old["bert.embeddings.position_ids"] = np.arange(17)[None]
    old["cls.predictions.decoder.weight"] = hub["bert.embeddings.word_embeddings.weight"].copy()
    old["cls.predictions.decoder.bias"] = hub["cls.predictions.bias"].copy()
    assert_equal(ported(old, naming, case), ported(hub, naming, case))


def test_an_untied_head_has_the_bias_that_its_release_has_trained():
    hub, twin = hub_of(case := "BertForMaskedLM-untied"), twin_of("BertForMaskedLM-untied", "flax")
    assert_equal(ported(hub | {"cls.predictions.bias": np.zeros(50, np.float32)}, "flax", case), twin)
    assert_equal(ported(without(hub, "decoder.bias"), "flax", case), twin)


@pytest.mark.parametrize("case", ["BertForMaskedLM", "GPT2LMHeadModel", "WhisperForConditionalGeneration"])
def test_tensorflow_has_no_place_for_an_untied_head(case):
    with pytest.raises(ckport.Error, match="should be a copy"):
        ported(hub_of(f"{case}-untied"), "h5", f"{case}-untied")
    ported(twin_of(case, "h5"), "hf", f"{case}-untied", says="tie_word_embeddings=True")


def test_a_config_that_transformers_4_would_misread_is_pointed_out():
    ported(hub_of(case := "T5ForConditionalGeneration-1.1"), "flax", case, says="tie_word_embeddings=False")


def test_flax_computes_sinusoidal_positions():
    found = ported(hub_of("DistilBertModel"), "flax", "DistilBertModel-sinusoidal")
    assert_equal(found, without(twin_of("DistilBertModel", "flax"), "position_embeddings"))
    hub = ported(found, "hf", "DistilBertModel-sinusoidal")
    assert_equal(hub, without(hub_of("DistilBertModel"), "position_embeddings"))


@pytest.mark.parametrize(
    ("case", "head", "scope"),
    [("BertForSequenceClassification", "classifier", ""), ("BertForQuestionAnswering", "qa_outputs", "cls/squad/")],
)
def test_a_run_of_googles_scripts_with_its_own_config(case, head, scope):
    hub = without(hub_of("BertForPreTraining"), "cls.") | hub_of(case)
    hub = {name: each.astype(np.float16) for name, each in hub.items()}
    run = {name: each.astype(np.float16) for name, each in twin_of("BertForPreTraining", "tf1").items()}
    run = without(run, "cls/")
    run |= {f"{scope}output_weights": hub[f"{head}.weight"], f"{scope}output_bias": hub[f"{head}.bias"]}
    slots = {f"{name}/adam_{slot}": each * 2 for name, each in run.items() for slot in "mv"}
    config = {"hidden_size": 12, "num_hidden_layers": 2, "vocab_size": 50}
    assert_equal(ported(run | slots | {"global_step": np.array(7)}, "hf", config, says="no place for .*adam_m"), hub)
    assert_equal(ported(hub, "tf1", case), run)


def test_openais_hparams_serve_as_the_config():
    hparams = {"n_vocab": 50, "n_ctx": 17, "n_embd": 12, "n_head": 3, "n_layer": 2}
    assert_equal(
        ported(twin_of("GPT2LMHeadModel", "tf1"), "hf", hparams, says="Call them vocab_size and n_positions"),
        hub_of("GPT2LMHeadModel"),
    )


def test_adafactors_state_is_a_stated_loss():
    twin = twin_of(case := "T5ForConditionalGeneration", "t5x")
    slots = ("m", "v", "v_row", "v_col")
    state = {f"{name.replace('target', 'state/param_states')}/{slot}": np.ones(1) for name in twin for slot in slots}
    assert_equal(ported(twin | state, "hf", case, says="no place for 'optimizer/state/param_states"), hub_of(case))
    with pytest.raises(ckport.Error, match="param_states"):
        ported(twin | state, "hf", case, strict=True)


def test_scalable_t5_has_its_layers_on_the_second_axis():
    hub = hub_of(case := "UMT5ForConditionalGeneration")
    scanned = ported(hub, "t5x", case)
    layer, ours = "decoder.block.1.layer.", "optimizer/target/decoder/decoder/"
    query = scanned[f"{ours}encoder_decoder_attention/query/kernel"]
    assert np.array_equal(query[:, 1], hub[f"{layer}1.EncDecAttention.q.weight"].T.reshape(12, 3, 5))
    out = scanned[f"{ours}self_attention/out/kernel"]
    assert np.array_equal(out[:, 1], hub[f"{layer}0.SelfAttention.o.weight"].T.reshape(3, 5, 12))
    table = scanned[f"{ours}relpos_bias/rel_embedding"]
    assert np.array_equal(table[:, 1], hub[f"{layer}0.SelfAttention.relative_attention_bias.weight"].T)
    assert_equal(ported(scanned, "hf", case), hub)


def test_a_map_may_name_keras_as_the_format_of_another_source():
    import h5py

    Path("m.map").write_text('format right "keras"\nbias = dense/bias:0')
    ckport.save({"bias": np.arange(3.0)}, "source.npz")
    ckport.convert("source.npz", "out.h5", transforms=["map m.map"])
    with h5py.File("out.h5") as file:
        assert file["dense/bias:0"][:].tolist() == [0, 1, 2]
