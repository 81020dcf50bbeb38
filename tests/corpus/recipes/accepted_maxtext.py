"""MaxText runs each port. Needs Python 3.12, maxtext 0.2.7 and DECOUPLE_GCLOUD=TRUE."""
import tempfile
from pathlib import Path

import maxtext
import numpy as np
from accepted_common import judge
from maxtext.configs import pyconfig
from maxtext.utils import model_creation_utils

LOCAL = dict(run_name="run", hardware="cpu", skip_jax_distributed_system=True, enable_goodput_recording=False,
             monitor_goodput=False, enable_gcp_goodput_metrics=False, enable_gcp_step_deviation_metrics=False,
             enable_tensorboard=False, managed_mldiagnostics_on_demand_profiling=False, log_config=False,
             dataset_type="synthetic", attention="dot_product", per_device_batch_size=1, max_target_length=8,
             max_prefill_predict_length=8, dtype="float32", weight_dtype="float32", matmul_precision="highest",
             override_model_config=True)
NAMES = {"llama": "llama2-7b", "mistral": "mistral-7b", "mixtral": "mixtral-8x7b", "qwen2": "qwen2.5-7b", "qwen3": "qwen3-0.6b",
         "qwen3_moe": "qwen3-30b-a3b", "gemma": "gemma-2b", "gemma2": "gemma2-27b", "gemma3_text": "gemma3-4b"}


def outputs(port):
    config, kind = port.config, port.config.model_type
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = dict(
        LOCAL, model_name="llama3.1-8b" if rope["rope_type"] == "llama3" else NAMES[kind], load_parameters_path=port.path,
        scan_layers=port.settings.get("scan", "true"), vocab_size=config.vocab_size + int(port.settings.get("spare", 0)),
        base_emb_dim=config.hidden_size, base_mlp_dim=config.intermediate_size, head_dim=config.head_dim,
        base_num_query_heads=config.num_attention_heads, base_num_kv_heads=config.num_key_value_heads,
        base_num_decoder_layers=config.num_hidden_layers // (2 if kind == "gemma2" else 1),
        normalization_layer_epsilon=config.rms_norm_eps, rope_max_timescale=int(rope["rope_theta"]),
        logits_via_embedding=config.tie_word_embeddings, normalize_embedding_logits=kind.startswith("gemma"))
    if kind in ("gemma2", "gemma3_text"):
        settings.update(sliding_window_size=config.sliding_window, rope_linear_scaling_factor=1.0)
    if hasattr(config, "num_local_experts"):
        hidden = getattr(config, "moe_intermediate_size", config.intermediate_size)
        settings.update(num_experts=config.num_local_experts, num_experts_per_tok=config.num_experts_per_tok,
                        base_mlp_dim=hidden, base_moe_mlp_dim=hidden, sparse_matmul=False, megablox=False)
    if port.vision:
        settings.update({f"{key}_for_vit": port.vision[key] for key in (
            "image_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")}, use_multimodal=True)
    with tempfile.TemporaryDirectory() as scratch:
        settings.update(base_output_directory=scratch, jax_cache_dir=scratch)
        base = Path(maxtext.__file__).parent / "configs" / "base.yml"
        model = model_creation_utils.from_pretrained(
            pyconfig.initialize(["", str(base), *(f"{key}={value}" for key, value in settings.items())]))
        model = model[0] if isinstance(model, tuple) else model
        logits = model(port.ids, np.arange(port.ids.size)[None], np.ones_like(port.ids), enable_dropout=False)
        found = {"logits": logits[..., :config.vocab_size]}
        if port.vision:
            found["image_tokens"] = model.vision_encoder(port.pixels.transpose(0, 2, 3, 1), deterministic=True)[0][0]
        return found


# A tied head rounds the embedding to bfloat16, which is exact for all but Gemma's scaled one.
judge(["maxtext"], "maxtext 0.2.7", outputs, tolerance=5e-3)
