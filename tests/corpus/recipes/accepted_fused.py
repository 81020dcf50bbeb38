"""transformers runs each port with fused experts, which must be the model's own state dict."""
import torch
import transformers
from accepted_common import judge
from safetensors.torch import load_file


def outputs(port):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(port.path))
    model.load_state_dict(load_file(port.path / "model.safetensors"))
    return {"logits": model.eval()(torch.tensor(port.ids)).logits.detach()}


judge(["fused"], "transformers 5.27.1", outputs)
