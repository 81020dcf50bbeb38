"""Have ckport port each model of classes_models.py, and transformers 4 load the result and compute its output.

Run as: classes_judge.py WORK flax|h5|tf1|t5x. Needs ckport and the packages of classes_twins.py. T5X needs on PYTHONPATH
convert_t5x_checkpoint_to_pytorch.py and convert_umt5_checkpoint_to_pytorch.py from the wheel of transformers 4.47.1.
TF1's and T5X's files are left in WORK/CASE/NAMING, since no library of ours writes them.
"""
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import ckport
import numpy as np
import torch
import transformers
from classes_twins import restore_old_jax, twin_class

FILES = {"flax": "flax_model.msgpack", "h5": "tf_model.h5"}
# transformers' loader knows no other heads in TF1.
TF1 = ["BertModel", "BertForPreTraining", "BertForMaskedLM", "BertForNextSentencePrediction", "GPT2Model", "GPT2LMHeadModel"]


def config_of(case, model_class):
    return model_class.config_class(**json.loads((case / "settings.json").read_text()))


def by_twin(case, naming, inputs):
    ported = case / f"ported-{naming}"
    shutil.rmtree(ported, ignore_errors=True)
    ckport.convert(case / "hf", ported / FILES[naming], transforms=[f"port {naming}"])
    model_class = twin_class(case, naming)
    config = config_of(case, model_class)
    if naming == "h5":
        import tensorflow as tf

        model, complaints = model_class.from_pretrained(ported, config=config, output_loading_info=True)
        # A dropout layer has no weights, and another number in each process.
        assert all(name.startswith("dropout") for names in complaints.values() for name in names), complaints
        return model(**{key: tf.constant(value) for key, value in inputs.items()})[0]
    import jax

    model, params = model_class.from_pretrained(ported, config=config, _do_init=False)
    assert not model._missing_keys and jax.tree.structure(params) == jax.tree.structure(model.params_shape_tree)
    return jax.jit(lambda params: model(**inputs, params=params)[0])(params)


def by_torch(case, naming, inputs):
    shutil.rmtree(case / naming, ignore_errors=True)
    model_class = getattr(transformers, case.name.partition("-")[0])
    model = model_class(config_of(case, model_class)).eval()
    if naming == "tf1":
        ckport.convert(case / "hf", f"{case / naming}/", transforms=["port tf1"], dst_format="tensorflow")
        # The loaders start from the module that has Google's or OpenAI's top scope.
        root = torch.nn.ModuleDict({"bert": model}) if case.name == "BertModel" else getattr(model, "transformer", model)
        model_class.load_tf_weights(root, model.config, str(case / "tf1/model.ckpt"))
    else:
        from flax import serialization

        ckport.convert(case / "hf", case / naming, transforms=["port t5x"], dst_format="t5x")
        tree = serialization.msgpack_restore((case / "t5x/checkpoint").read_bytes())["optimizer"]
        sys.modules.setdefault("t5x", SimpleNamespace(checkpoints=SimpleNamespace())).checkpoints.load_t5x_checkpoint = lambda _: tree
        is_encoder_only = "Encoder" in case.name
        if case.name.startswith("UMT5"):
            from convert_umt5_checkpoint_to_pytorch import load_t5x_weights_in_t5

            load_t5x_weights_in_t5(model, model.config, None, is_encoder_only, scalable_attention=True)
        else:
            from convert_t5x_checkpoint_to_pytorch import load_t5x_weights_in_t5

            load_t5x_weights_in_t5(model, model.config, None, is_encoder_only)
    return model(**{key: torch.tensor(value) for key, value in inputs.items()})[0].detach()


def is_judged(case, naming):
    if naming == "h5" and case.name.endswith(("-untied", "-unbiased")):  # TensorFlow's classes ignore those settings
        return False
    if naming == "t5x":
        return "T5" in case.name and case.name != "T5Model"  # the script insists on a head
    return case.name in TF1 if naming == "tf1" else (case / naming).exists()


if __name__ == "__main__":
    naming = sys.argv[2]
    transformers.logging.set_verbosity_error()
    if naming == "flax":
        restore_old_jax()
    for case in sorted(Path(sys.argv[1]).iterdir()):
        if is_judged(case, naming):
            inputs = dict(np.load(case / "io.npz"))
            expected = inputs.pop("output")
            try:
                found = np.asarray((by_twin if naming in FILES else by_torch)(case, naming, inputs))
            except Exception as error:
                print("FAILED", case.name, repr(error), flush=True)
                continue
            gap = np.abs(found - expected).max() / np.abs(expected).max()
            print("agrees" if gap < 1e-4 else "DIFFERS", case.name, f"{gap:.0e}", flush=True)
