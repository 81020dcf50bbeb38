"""Megatron saves a Llama from two tensor-parallel ranks, with its logits, into tests/maps/megatron/.

Needs torch and megatron-core 0.16.1, and no GPU. It takes no arguments.
"""
import argparse
import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

OUT = Path(__file__).resolve().parents[2] / "maps" / "megatron"
IDS = torch.tensor([[3, 5, 7, 11, 13, 17, 19, 23]])
CONFIG = dict(architectures=["LlamaForCausalLM"], model_type="llama", vocab_size=25, hidden_size=24, intermediate_size=10,
              num_hidden_layers=2, num_attention_heads=12, num_key_value_heads=4, head_dim=4, rms_norm_eps=1e-5)
PADDED_VOCAB = 32


def join(rank, ranks, scratch):
    torch.cuda.current_device, torch.cuda.synchronize = (lambda: "cpu"), (lambda *_: None)
    from megatron.core import parallel_state, tensor_parallel

    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)


def llama(sizes, padded_vocab, **settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=sizes.num_hidden_layers, hidden_size=sizes.hidden_size, ffn_hidden_size=sizes.intermediate_size,
        num_attention_heads=sizes.num_attention_heads, num_query_groups=sizes.num_key_value_heads, kv_channels=sizes.head_dim,
        normalization="RMSNorm", gated_linear_unit=True, activation_func=torch.nn.functional.silu, add_bias_linear=False,
        tensor_model_parallel_size=torch.distributed.get_world_size(), layernorm_epsilon=sizes.rms_norm_eps, use_cpu_initialization=True)
    return GPTModel(config, get_gpt_layer_local_spec(normalization="RMSNorm"), padded_vocab, 8, position_embedding_type="rope",
                    parallel_output=False, **settings).eval().requires_grad_(False)


def logits_of(model, ids):
    return model(ids, torch.arange(8)[None], torch.ones(1, 1, 8, 8).triu(1).bool())


def run(rank, scratch):
    join(rank, 2, scratch)
    from megatron.core import dist_checkpointing

    model = llama(SimpleNamespace(**CONFIG), PADDED_VOCAB)
    for n, parameter in enumerate(model.parameters()):
        is_norm = parameter.ndim == 1
        torch.manual_seed(2 * n + (0 if is_norm else rank))
        parameter.copy_(is_norm + 0.3 * torch.randn_like(parameter))
    logits = logits_of(model, IDS)
    with contextlib.chdir(OUT):  # the metadata records the path
        dist_checkpointing.save({"model": model.sharded_state_dict(), "iteration": 10}, "distributed")
    file = OUT / "iter_0000010" / f"mp_rank_{rank:02}" / "model_optim_rng.pt"
    file.parent.mkdir(parents=True)
    # The wrapping imitates that of Megatron-LM's save_checkpoint, which is not in megatron-core.
    torch.save({"args": argparse.Namespace(padded_vocab_size=PADDED_VOCAB), "checkpoint_version": 3.0, "iteration": 10,
                "model": model.state_dict_for_save_checkpoint(), "rng_state": [{"torch_rng_state": torch.get_rng_state()[:8].clone()}]}, file)
    if rank == 0:
        np.savez(OUT / "io.npz", ids=IDS, logits=logits)


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    (OUT / "distributed").mkdir(parents=True)
    (OUT / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (scratch,), nprocs=2)
