"""The `gemma` package runs each port. Needs Python 3.12, gemma 4.0.1, kauldron and tensorflow."""
import einops
import jax.numpy as jnp
from accepted_common import judge
from gemma import gm
from gemma.gm.nn.vision import _vision, _vision_utils

KINDS = {"sliding_attention": gm.nn.AttentionType.LOCAL_SLIDING, "full_attention": gm.nn.AttentionType.GLOBAL}
SCALES = gm.nn.config.QueryPreAttentionNormalisation


def outputs(port):
    config, vision, encoder = port.config, port.vision, None
    if vision:
        tower = _vision_utils.ViTModel(width=vision["hidden_size"], depth=vision["num_hidden_layers"],
                                       mlp_dim=vision["intermediate_size"], num_heads=vision["num_attention_heads"])
        encoder = _vision.SigLiPFromPatches(siglip_encoder=tower, image_height=vision["image_size"], image_width=vision["image_size"])
    by_head_dim = config.query_pre_attn_scalar == config.head_dim
    model = gm.nn.Transformer(dtype=jnp.float32, config=gm.nn.config.TransformerConfig(
        num_embed=config.vocab_size + int(port.settings.get("spare", 0)), embed_dim=config.hidden_size,
        hidden_dim=config.intermediate_size, num_heads=config.num_attention_heads, num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim, attention_types=tuple(KINDS[kind] for kind in config.layer_types),
        sliding_window_size=config.sliding_window, final_logit_softcap=config.final_logit_softcapping,
        attn_logits_soft_cap=config.attn_logit_softcapping, use_post_attn_norm=True, use_post_ffw_norm=True,
        use_qk_norm=config.model_type != "gemma2", transpose_gating_einsum=port.settings.get("transpose_gating") != "false",
        query_pre_attn_norm=SCALES.BY_ONE_OVER_SQRT_HEAD_DIM if by_head_dim else SCALES.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS,
        global_base_frequency=config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"],
        vision_encoder=encoder))
    variables = {"params": gm.ckpts.load_params(port.path)}
    found = {"logits": model.apply(variables, tokens=jnp.asarray(port.ids)).logits[..., :config.vocab_size]}
    if vision:
        patches = einops.rearrange(port.pixels, "n c (h y) (w x) -> 1 n (h w) (y x c)", y=14, x=14)
        found["image_tokens"] = model.apply(variables, method=lambda self: self.embedder.encode_vision(
            self.vision_encoder(patches=jnp.asarray(patches), is_training=False)))[0]
    return found


judge(["gemma"], "gemma 4.0.1", outputs)
