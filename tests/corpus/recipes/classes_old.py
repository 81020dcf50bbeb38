"""Have older releases of transformers save some models of classes_models.py, to WORK/CASE/h5-VERSION.

Run as: classes_old.py WORK, with transformers 3.1.0, 4.12.5 or 4.26.1, tensorflow, tf-keras, sacremoses and sentencepiece.
"""
import importlib
import json
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

os.environ.update(TF_USE_LEGACY_KERAS="1", USE_TF="1", USE_TORCH="0", USE_FLAX="0")

import numpy as np
import tensorflow as tf
import tf_keras
from safetensors.numpy import load_file

# Those releases import the Keras and the tokenizers of their day.
for module in ["", ".engine", ".engine.data_adapter", ".engine.keras_tensor", ".saving", ".saving.legacy",
               ".saving.legacy.hdf5_format", ".backend"]:
    sys.modules["keras" + module] = importlib.import_module("tf_keras.src" + module)
for module in ["", ".implementations", ".decoders", ".normalizers", ".processors", ".pre_tokenizers", ".models", ".trainers"]:
    sys.modules["tokenizers" + module] = MagicMock(__spec__=MagicMock())
sys.modules["transformers.dependency_versions_check"] = MagicMock()

import transformers
from transformers.modeling_tf_pytorch_utils import convert_tf_weight_name_to_pt_weight_name as torch_name

CASES = ["BertForPreTraining", "BertForMaskedLM", "BertForSequenceClassification", "RobertaForMaskedLM",
         "RobertaForSequenceClassification", "DistilBertForMaskedLM", "GPT2LMHeadModel", "GPT2DoubleHeadsModel",
         "T5ForConditionalGeneration", "T5ForConditionalGeneration-1.1", "T5EncoderModel", "ViTForImageClassification",
         "WhisperForConditionalGeneration", "WhisperModel"]


def save(case, model_class, version):
    tf_keras.backend.clear_session()
    model = model_class(model_class.config_class(**json.loads((case / "settings.json").read_text())))
    inputs = {key: value for key, value in np.load(case / "io.npz").items() if key != "output"}
    model({key: tf.constant(value, tf.int32 if value.dtype.kind == "i" else None) for key, value in inputs.items()})
    state = load_file(case / "hf/model.safetensors")
    for weight in model.weights:
        name = torch_name(weight.name, **({"tf_weight_shape": weight.shape} if version > "4.2" else {}))[0]
        name = name if name in state else next((key for key in state if key.endswith(name) or name.endswith(key)), None)
        if name is not None:  # the first releases have weights that nothing reads
            value = state[name]
            if weight.name.endswith("kernel:0"):
                value = value.transpose(*range(2, value.ndim), 1, 0)
            weight.assign(value.reshape(weight.shape))
    (case / f"h5-{version}").mkdir(exist_ok=True)
    model.save_weights(str(case / f"h5-{version}/tf_model.h5"))


if __name__ == "__main__":
    version = transformers.__version__
    for case in CASES:
        model_class = getattr(transformers, "TF" + case.partition("-")[0], None)
        if model_class is not None and not (version < "4" and case.endswith("1.1")):
            save(Path(sys.argv[1], case), model_class, version)
