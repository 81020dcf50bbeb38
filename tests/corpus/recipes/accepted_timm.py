"""timm's loader of Google's .npz files runs each ViT. Needs torch and timm 1.0."""
import sys
from unittest.mock import MagicMock

import torch
from accepted_common import judge

# timm imports torchvision, but its ViT does not use it.
for module in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ".models", ".models.feature_extraction"):
    sys.modules["torchvision" + module] = MagicMock()
sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
sys.modules["torchvision"].transforms.ToTensor = object
import timm


def outputs(port):
    config = port.config
    model = timm.models.VisionTransformer(
        img_size=config.image_size, patch_size=config.patch_size, embed_dim=config.hidden_size, depth=config.num_hidden_layers,
        num_heads=config.num_attention_heads, num_classes=len(config.id2label), no_embed_class="class_position" in port.settings,
        mlp_ratio=(config.intermediate_size + 0.5) / config.hidden_size)
    model.load_pretrained(str(port.path))
    return {"logits": model.eval()(torch.tensor(port.pixels)).detach()}


judge(["big_vision", "vit_jax"], "timm 1.0.32", outputs)
