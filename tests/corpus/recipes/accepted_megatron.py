"""Megatron runs each port on one rank. Needs torch and megatron-core 0.16.1, and no GPU."""
import shutil
import tempfile

import torch
from accepted_common import judge
from megatron_llama import join, llama, logits_of


def outputs(port):
    from megatron.core import dist_checkpointing

    rope = port.config.rope_parameters
    model = llama(port.config, 128, share_embeddings_and_output_weights=port.config.tie_word_embeddings,
                  rotary_base=rope["rope_theta"], rope_scaling=rope["rope_type"] == "llama3")
    directory = shutil.copytree(port.path, port.path.with_name("completed"), dirs_exist_ok=True)
    (directory / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    torch.save({}, directory / "common.pt")
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(directory), strict="log_all"), strict=False)
    return {"logits": logits_of(model, torch.tensor(port.ids))[..., :port.config.vocab_size]}


with tempfile.TemporaryDirectory() as scratch:
    join(0, 1, scratch)
    judge(["megatron"], "megatron-core 0.16.1", outputs)
