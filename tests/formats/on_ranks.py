"""Real ranks of torch on loopback, in a process of their own. Usage: on_ranks.py save|resume DIRECTORY

`save` leaves a directory for each case, and beside it CASE.pt with what torch itself gathers.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map_only

RANKS = 6


def network(seed=0):
    """With fewer rows than ranks in one layer, a tie and a buffer."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(7, 13), nn.Linear(13, 2), nn.Linear(2, 7), nn.Linear(7, 7), nn.Linear(7, 7))
    net[4].weight = net[3].weight
    net.register_buffer("seen", torch.tensor(seed + 5))
    return net


def train(net, optimizer):
    net(torch.ones(2, 7)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def gathered(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def keep(directory, tree, name="model_world_size_6_rank_{}.pt", whole=None):
    file = directory / name.format(dist.get_rank())
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(tree, file)
    whole = gathered(tree) if whole is None else whole
    if dist.get_rank() == 0:
        torch.save(whole, directory.with_suffix(".pt"))


def every_placement(mesh):
    choices = itertools.product([Replicate(), Shard(0), Shard(1)], repeat=mesh.ndim)
    return {
        f"{placements} {shape}": distribute_tensor(torch.randn(shape), mesh, placements, src_data_rank=None)
        for placements in choices
        for shape in [(13, 7), (2, 5, 3), (0, 4)][: 4 - mesh.ndim]
    }


def save(out):
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    keep(out / "line", every_placement(line), "rank{}.pth")
    keep(out / "grid", every_placement(grid), "rank_{:02}/model.pt")
    keep(out / "cube", every_placement(init_device_mesh("cpu", (2, 1, 3))), "model_shard_{}.bin")
    strided = {
        f"{rows} {factor}": distribute_tensor(torch.randn(rows, 3), mesh, placements, src_data_rank=None)
        for rows in (24, 17, 5)
        for factor in (2, 4)
        for mesh, placements in [(line, [_StridedShard(0, split_factor=factor)])]
    }
    whole = gathered(tree_map_only(DTensor, as_plain_strides, strided))
    keep(out / "strided", strided, whole=whole)

    for case, mesh in (("fsdp", line), ("hsdp", grid)):
        net = fully_shard(network(), mesh=mesh)
        train(net, optimizer := torch.optim.Adam(net.parameters()))
        keep(out / case, state := {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": 1})
    net = parallelize_module(network(), grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    keep(out / "tp", net.state_dict())
    keep(out / "tp-fsdp", fully_shard(net, mesh=grid["dp"]).state_dict())
    stage = f"stage{grid['tp'].get_local_rank()}"
    stages = {name: torch.randn(5, 2) for name in ("stage0", "stage1")}
    keep(out / "pipeline", {stage: distribute_tensor(stages[stage], grid["dp"], [Shard(0)])}, whole=stages)
    shared = distribute_tensor(torch.ones(6), line, [Shard(0)])
    keep(out / "experts", {"shared": shared, "same": torch.ones(2), "expert": torch.full((2,), dist.get_rank())})
    keep(out / "partial", {"w": DTensor.from_local(torch.ones(2), line, [Partial()])})

    whole = {"rows": torch.randn(13, 3), "columns": torch.randn(3, 4)}
    places = [f"rank:{rank}/cpu" for rank in range(RANKS)]
    specs = [sharding_spec.ChunkShardingSpec(axis, places) for axis in (0, 1)]
    sharded = {name: sharded_tensor.empty(spec, whole[name].shape) for name, spec in zip(whole, specs, strict=True)}
    for name, tensor in sharded.items():
        for shard in tensor.local_shards():
            (top, left), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(whole[name][top : top + height, left : left + width])
    keep(out / "sharded-tensor", sharded, whole=whole)

    state = {"model": state["model"] | every_placement(grid), "step": 1}
    as_safetensors = dcp.FileSystemWriter(out / "safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state, checkpoint_id=out / "no-collectives", use_collectives=False)
    dcp.save(state, storage_writer=as_safetensors)
    dcp.save(state["model"], storage_writer=dcp.HuggingFaceStorageWriter(str(out / "hf"), save_distributed=True))
    whole = gathered(state)
    if dist.get_rank() == 0:
        for case, tree in (("no-collectives", whole), ("safetensors", whole), ("hf", whole["model"])):
            torch.save(tree, out / f"{case}.pt")


def as_plain_strides(dtensor):
    """torch gathers a stride that stands for no order of the mesh only once it is told so."""
    dtensor._spec.use_strided_shard_as_shard_order = False
    dtensor._spec.shard_order = dtensor._spec.compute_default_shard_order(dtensor.placements)
    return dtensor


def resume(out):
    """Load `checkpoint` into another network, cut by columns, and save it after one more step."""
    net = fully_shard(network(seed=1), shard_placement_fn=lambda each: Shard(1) if each.shape == (7, 2) else None)
    optimizer = torch.optim.Adam(net.parameters())
    model_state, optimizer_state = get_state_dict(net, optimizer)
    state = {"model": model_state, "optimizer": optimizer_state, "step": 0, "hooks": {}}
    dcp.load(state, checkpoint_id=out / "checkpoint")
    set_state_dict(net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(net, optimizer)
    whole = gathered(net.state_dict())
    if dist.get_rank() == 0:
        torch.save({"model": whole, "step": state["step"]}, out / "resumed.pt")


def run(rank, ranks, scratch, work, out):
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=ranks)
    work(out)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # once, and not in each rank

    torch.set_num_threads(1)
    work, ranks = {"save": (save, RANKS), "resume": (resume, 2)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            run, (ranks, scratch, work, Path(sys.argv[2])), ranks, start_method="fork"
        )
