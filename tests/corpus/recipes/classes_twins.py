"""Have transformers 4.49 save the models of classes_models.py for Flax or TensorFlow. Needs torch, and flax or tf-keras.

Run as: classes_twins.py WORK flax|h5. Each goes to WORK/CASE/flax or WORK/CASE/h5.
"""
import json
import sys
import traceback
from pathlib import Path

import numpy as np
import transformers
from safetensors.torch import load_file

SHARDED = ["BertForPreTraining", "BertModel", "GPT2LMHeadModel", "T5ForConditionalGeneration-1.1",
           "ViTForImageClassification", "WhisperForConditionalGeneration"]


def twin_class(case, naming):
    kind = case.name.partition("-")[0]
    if naming == "flax":
        return getattr(transformers, "Flax" + kind.replace("BertLMHeadModel", "BertForCausalLM"), None)
    return getattr(transformers, "TF" + kind, None)


def save(case, naming):
    model_class = twin_class(case, naming)
    torch_class = getattr(transformers, case.name.partition("-")[0])
    config = model_class.config_class(**json.loads((case / "settings.json").read_text()))
    original = torch_class(config)
    original.load_state_dict(load_file(case / "hf/model.safetensors"), strict=False)
    if naming == "flax":
        import jax
        from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

        model = model_class(config, _do_init=False)  # random weights would take long to compile
        model._is_initialized = True
        model.params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), model.params_shape_tree)
        state = {name.replace("proj_out", "lm_head"): value for name, value in original.state_dict().items()}
        converted = convert_pytorch_state_dict_to_flax(state, model)
        model.params = jax.tree.map_with_path(lambda path, _: at(converted, path), model.params)
    else:
        model = model_class(config)
        model.build_in_name_scope()
        transformers.load_pytorch_model_in_tf2_model(model, original, allow_missing_keys=True)
    model.save_pretrained(case / naming)
    if naming == "h5" and case.name in SHARDED:
        model.save_pretrained(case / "h5-sharded", max_shard_size="8KB")


def restore_old_jax():
    """T5 and DistilBERT use what JAX has since dropped."""
    import jax
    import jax.numpy as jnp

    jax.core.Tracer.split = jnp.split
    clip = jnp.clip
    jnp.clip = lambda array, min=None, max=None, a_max=None: clip(array, min, max if a_max is None else a_max)


def at(tree, path):
    for step in path:
        tree = tree[step.key]
    return tree


if __name__ == "__main__":
    naming = sys.argv[2]
    if naming == "flax":
        restore_old_jax()
    for case in sorted(Path(sys.argv[1]).iterdir()):
        if twin_class(case, naming) and not (case / naming).exists():
            try:
                save(case, naming)
                print("wrote", case.name, flush=True)
            except Exception:
                print("FAILED", case.name, traceback.format_exc(limit=-2), flush=True)
