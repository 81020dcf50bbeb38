"""Rank files as trainers save them, and the plain torch scripts that join them.

rank_files.py make LAYOUT DIRECTORY RANKS MEGABYTES
rank_files.py join LAYOUT DIRECTORY OUT.safetensors
"""

import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

LAYERS = 16
SUB_GROUP = 1 << 26  # elements in each of a rank's flat buffers
SHARDED_AXIS = {"fsdp-rows": 0, "fsdp-columns": 1}


def shapes(megabytes):
    """A transformer's, in float32."""
    width = math.isqrt(megabytes * 1_000_000 // 4 // (12 * LAYERS))
    layer = {"qkv": (3 * width, width), "out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    layer["norm"] = (width,)
    return {f"layers.{index}.{name}": torch.Size(shape) for index in range(LAYERS) for name, shape in layer.items()}


def make_zero3(directory, ranks, sizes):
    """Without Adam's moments, which `cp` would copy and a join does not read."""
    count = sum(math.ceil(shape.numel() / ranks) for shape in sizes.values())
    for rank in range(ranks):
        groups = [torch.rand(min(SUB_GROUP, count - start)) for start in range(0, count, SUB_GROUP)]
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": groups}
        model = {"module": {name: torch.empty(0) for name in sizes}, "param_shapes": [sizes], "buffer_names": []}
        torch.save({"optimizer_state_dict": state}, directory / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model, directory / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def make_fsdp(directory, ranks, sizes, axis):
    """One rank after another, in a process group that does not communicate."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for rank in range(ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        mesh, state = init_device_mesh("cpu", (ranks,)), {}
        for name, shape in sizes.items():
            placement = Shard(min(axis, len(shape) - 1))
            state[name] = distribute_tensor(torch.rand(shape), mesh, [placement], src_data_rank=None)
        torch.save(state, directory / f"model_world_size_{ranks}_rank_{rank}.pt")
        dist.destroy_process_group()


def load_ranks(directory, pattern):
    files = sorted(directory.glob(pattern), key=lambda file: (len(file.name), file.name))
    return [torch.load(file, mmap=True, weights_only=False) for file in files]


def join_zero3(directory):
    (sizes,) = load_ranks(directory, "*rank_0_*model_states.pt")[0]["param_shapes"]
    ranks = load_ranks(directory, "*optim_states.pt")
    flats = [torch.cat(rank["optimizer_state_dict"]["fp32_flat_groups"]) for rank in ranks]
    whole, start = {}, 0
    for name, shape in sizes.items():
        stop = start + math.ceil(shape.numel() / len(flats))
        whole[name] = torch.cat([flat[start:stop] for flat in flats])[: shape.numel()].view(shape)
        start = stop
    return whole


def join_fsdp(directory):
    ranks = load_ranks(directory, "model_*.pt")
    return {
        name: torch.cat([rank[name].to_local() for rank in ranks], first.placements[0].dim)
        for name, first in ranks[0].items()
    }


if __name__ == "__main__":
    action, layout, directory, *rest = sys.argv[1:]
    directory = Path(directory)
    if action == "join":
        save_file(join_zero3(directory) if layout == "zero3" else join_fsdp(directory), rest[0])
    else:
        directory.mkdir(parents=True)
        ranks, sizes = int(rest[0]), shapes(int(rest[1]))
        if layout == "zero3":
            make_zero3(directory, ranks, sizes)
        else:
            make_fsdp(directory, ranks, sizes, SHARDED_AXIS[layout])
