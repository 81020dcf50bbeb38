"""The files of several ranks open as what torch itself gathers from them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckport
from ckport import Damaged, Error, Node
from ckport_plugins.formats.ranks.dtensor import share_of_dtensor
from formats import on_ranks
from support import CORPUS, filled, snapshot

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore::UserWarning")]
VERL = "model_world_size_6_rank_{}.pt"


def run_ranks(work, directory):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, on_ranks.__file__, work, directory], env=os.environ | loopback, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run_ranks("save", directory := tmp_path_factory.mktemp("ranks"))
    return directory


@pytest.fixture
def copy(saved, tmp_path):
    return lambda case: Path(shutil.copytree(saved / case, tmp_path / case))


def leaves(tree, path=()):
    if isinstance(tree, torch.Tensor):
        return {path: (tree.dtype, tuple(tree.shape), tree.flatten().tolist())}
    if not isinstance(tree, dict):
        return {path: tree}
    return {inner: leaf for key, child in tree.items() for inner, leaf in leaves(child, (*path, key)).items()}


def loaded(source, **options):
    return leaves(ckport.load(source, into="torch", **options))


# A file for each rank


@pytest.mark.parametrize(
    "case",
    [
        *("line", "grid", "cube", "strided", "fsdp", "hsdp", "tp", "tp-fsdp", "pipeline", "sharded-tensor"),
        *("no-collectives", "safetensors", "hf"),
    ],
)
def test_ranks_open_as_torch_gathers_them(saved, case):
    whole = leaves(torch.load(saved / f"{case}.pt"))
    last_file = max(file for file in (saved / case).rglob("*") if file.is_file())
    assert loaded(saved / case) == whole
    report = ckport.convert(last_file, "out.pt")
    assert leaves(torch.load("out.pt")) == whole
    assert report.losses == ()


def test_tied_weights_stay_tied(saved):
    ckpt = ckport.open(saved / "fsdp")
    assert ckpt["model", "3.weight"] is ckpt["model", "4.weight"]
    assert ckpt["model", "3.bias"] is not ckpt["model", "4.bias"]


def test_partial_sums_are_refused(saved):
    with pytest.raises(Error, match=r"at 'w' in model_world_size_6_rank_0.pt, its placement is Partial"):
        ckport.open(saved / "partial")


@pytest.mark.parametrize("rank", [0, 3, 5])
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("hsdp", VERL),
        ("sharded-tensor", VERL),
        ("line", "rank{}.pth"),
        ("grid", "rank_{:02}/model.pt"),
        ("no-collectives", "__{}.metadata"),
        ("no-collectives", "__{}_0.distcp"),
        ("safetensors", "__{}_0.distcp"),
    ],
)
def test_a_missing_rank_is_named(copy, case, name, rank):
    (copy(case) / name.format(rank)).unlink()
    with pytest.raises(Error, match=rf"{re.escape(name.format(rank))}\)?,? is missing"):
        ckport.convert(case, "out.pt")


def test_the_last_rank_of_a_save_without_collectives_is_missed(copy):
    for file in copy("no-collectives").glob("__5*"):
        file.unlink()
    with pytest.raises(Damaged, match="rank 5"):
        ckport.open("no-collectives")


def test_a_missing_hugging_face_shard_is_named(copy):
    next(copy("hf").glob("shard-00002-*")).unlink()
    with pytest.raises(Error, match="shard-00002 are missing"):
        ckport.convert("hf", "out.pt")


@pytest.mark.parametrize("case", ["fsdp", "sharded-tensor"])
def test_a_rank_that_repeats_another_is_named(copy, case):
    shutil.copy(copy(case) / VERL.format(1), Path(case, VERL.format(2)))
    with pytest.raises(Damaged, match=r"rank_2.pt has the same shard as \w+rank_1.pt"):
        ckport.open(case)


def test_ranks_of_different_saves_are_refused(copy, saved):
    shutil.copy(saved / "hsdp" / VERL.format(1), copy("fsdp"))
    with pytest.raises(Damaged, match=r"in \w+rank_1.pt overlaps that at .* in \w+rank_2.pt"):
        ckport.open("fsdp")


def test_the_order_comes_from_the_files_and_not_their_names(copy, saved):
    first, second = copy("fsdp") / VERL.format(1), Path("fsdp", VERL.format(2))
    first.rename("aside"), second.rename(first), Path("aside").rename(second)
    assert loaded("fsdp") == loaded(saved / "fsdp")


@pytest.mark.parametrize(("case", "name"), [("fsdp", VERL.format(1)), ("hf", "shard-00002-*")])
def test_one_file_opens_alone_when_that_is_asked_for(saved, case, name):
    (file,) = (saved / case).glob(name)
    report = ckport.convert(file, "out.pkl", src_format="partial=true")
    assert "only a part" in " ".join(report.notes) and report.bytes < ckport.convert(file, "all.pkl").bytes


def test_a_file_without_the_others_opens_as_a_piece(saved):
    shutil.copy(saved / "fsdp" / VERL.format(0), ".")
    assert ckport.open(VERL.format(0)).tensors
    with pytest.raises(Error, match=r"only a part.*rank 1 \(model_world_size_6_rank_1.pt\)"):
        ckport.convert(VERL.format(0), "out.pt")


def test_a_directory_stands_for_its_model_and_a_file_for_its_own_set(copy, saved):
    actor = copy("tp")
    for rank in range(6):
        shutil.copy(saved / "fsdp" / VERL.format(rank), actor / f"optim_world_size_6_rank_{rank}.pt")
    assert loaded(actor) == loaded(saved / "tp")
    assert "optim_world_size_6_rank_*.pt" in ckport.convert(actor, "out.pt").losses[0]
    assert loaded(actor / "optim_world_size_6_rank_4.pt") == loaded(saved / "fsdp")


def test_verls_config_goes_along_to_a_directory(copy):
    (copy("tp") / "huggingface").mkdir()
    Path("tp/huggingface/config.json").write_text('{"dtype": "float32"}')
    assert not ckport.convert("tp", "out/", dst_format="safetensors", transforms=["cast bfloat16"]).losses
    assert json.loads(Path("out/config.json").read_text()) == {"dtype": "bfloat16"}


def test_runs_whose_directories_are_named_by_a_rank_stay_apart(saved):
    shutil.copytree(saved / "tp", "lora_rank_0"), shutil.copytree(saved / "fsdp", "lora_rank_1")
    assert loaded(f"lora_rank_1/{VERL.format(0)}") == loaded("lora_rank_1") == loaded(saved / "fsdp")


def test_the_steps_that_only_the_first_rank_saved_are_a_run():
    filled("run/rank0_step10.pt", 1), filled("run/rank0_step20.pt", 2)
    assert ckport.steps("run") == [10, 20] and ckport.load("run")["a"][0, 0] == 2


def test_directories_of_ranks_are_the_steps_of_a_run(saved):
    shutil.copytree(saved / "tp", "run/global_step_9"), shutil.copytree(saved / "fsdp", "run/global_step_10")
    assert ckport.steps("run") == [9, 10] and loaded("run", step=9) == loaded(saved / "tp")


@pytest.mark.parametrize(
    "mesh",
    [
        {"mesh": ckport.Tensor("int32", (3, 2), ckport.Data.of(bytes(24)))},
        {"_layout": {"shape": (3, 2), "stride": (2, 1)}},
        {"_layout": {"shape": ((3, 1), 2), "stride": ((2, 1), 1)}},
    ],
)
def test_the_meshes_of_other_releases_are_understood(saved, mesh):
    dtensor = ckport.open(saved / "tp-fsdp" / VERL.format(3), format="torch").subtree("0.weight").to_nodes()
    starts = [piece.start for piece in share_of_dtensor(dtensor, "").pieces]
    dtensor["_spec"]["mesh"] = ckport.Checkpoint.from_tree(mesh | {"_coordinate_on_dim": [1, 1]}).to_nodes()
    assert [piece.start for piece in share_of_dtensor(dtensor, "").pieces] == starts == [(9, 0)]
    dtensor["_spec"]["mesh"] = Node()
    with pytest.raises(Error, match="cannot join"):
        share_of_dtensor(dtensor, "")


# Side by side


@pytest.mark.parametrize("name", ["consolidated.{:02}.pth", "mp_rank_{:02}/model_optim_rng.pt", "model_rank_{}.pt"])
def test_files_that_do_not_say_how_they_were_cut_open_side_by_side(name):
    for rank in range(11):
        filled(f"model/{name.format(rank)}", rank, names="a")
    Path("model/params.json").write_text("{}")
    for source in ("model", f"model/{name.format(1)}", f"model/{name.format(1).partition('/')[0]}"):
        ckpt = ckport.open(source)
        assert [(path, tensor.numpy()[0, 0]) for path, tensor in ckpt.items()] == [((r, "a"), r) for r in range(11)]
        assert list(ckpt.metadata.companions) == ["params.json"]
    assert "side by side" in ckport.convert("model", "out.safetensors").notes[0]
    assert list(ckport.open(f"model/{name.format(1)}", format="partial=true")) == [("a",)]
    Path("model", name.format(4)).unlink()
    with pytest.raises(Damaged, match=re.escape(f"rank 4 ({name.format(4)}) is missing")):
        ckport.open("model")


def test_a_file_with_the_whole_model_opens_alone():
    for rank in range(3):
        torch.save({"weight": torch.eye(3), "running_mean": torch.full((3,), rank)}, f"model_rank{rank}.pt")
    assert loaded("model_rank1.pt") == leaves(torch.load("model_rank1.pt"))


def test_flat_shards_beside_a_common_table_are_not_the_whole_model():
    for rank in range(2):
        torch.save({"table": torch.eye(3), "flat": torch.full((50,), rank)}, f"model_rank{rank}.pt")
    assert list(ckport.load("model_rank1.pt")) == [0, 1]


def test_tensors_that_are_no_replicas_are_a_loss(saved):
    assert not ckport.convert(saved / "fsdp", "same.pt").losses
    with pytest.raises(Error, match="different values for 'expert',"):
        ckport.convert(saved / "experts", "out.pt", strict=True)


def test_megatrons_stages_have_a_key_of_their_own():
    for tensor, stage in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        filled(f"run/iter_0000100/mp_rank_{tensor:02}_{stage:03}/model_optim_rng.pt", names="a")
    assert list(ckport.open("run")) == [(0, 0, "a"), (0, 1, "a"), (1, 0, "a"), (1, 1, "a")]
    shutil.rmtree("run/iter_0000100/mp_rank_01_001")
    with pytest.raises(Damaged, match=r"mp_rank_01_001/model_optim_rng.pt\) is missing"):
        ckport.open("run")


def test_replacing_one_ranks_file_leaves_the_others():
    for rank in (0, 1):
        filled(f"consolidated.0{rank}.pth", rank)
    filled("consolidated.00.pth", 7, overwrite=True)
    assert [tree["a"][0, 0] for tree in ckport.load("consolidated.00.pth").values()] == [7, 1]


@pytest.mark.parametrize("own", ["model.safetensors", "checkpoint_5.pt", "consolidated.00.pth"])
def test_stray_files_of_ranks_do_not_take_over_a_directory(own):
    filled(f"model/{own}", names="w")
    if "consolidated" not in own:
        filled("model/stats_rank0.pt"), filled("model/stats_rank1.pt")
    assert list(ckport.open("model")) == [("w",)]


# ZeRO. The corpus holds each stage against DeepSpeed's own result.


@pytest.fixture
def zero(case):
    return lambda name: case(f"ranks/{name}") / "checkpoint"


def rewrite(file, change):
    """Through ckport's own tree, since the pickle names DeepSpeed's classes."""
    tree = ckport.open(file, format="torch").to_tree()
    change(tree)
    ckport.save(tree, file, format="torch record=false", overwrite=True)


@pytest.mark.parametrize("name", ["zero2-bf16", "zero3"])
def test_any_file_of_zero_opens_its_step_and_each_is_needed(zero, name):
    run = zero(name)
    whole = loaded(run)
    for file in list((run / "global_step1").iterdir()):
        assert (loaded(file) == whole) == (file.name != "mp_rank_00_model_states.pt")
        assert ("ds_version",) in ckport.open(file, format="partial=true")
        file.rename("aside")
        with pytest.raises(Damaged, match=rf"{file.name}.* is missing"):
            ckport.open(run)
        Path("aside").rename(file)


def test_zero_keeps_its_ties_and_reports_the_optimizer(zero):
    report = ckport.convert(zero("zero3"), "out.pt")
    result = torch.load("out.pt")
    assert result["head.weight"].data_ptr() == result["embed.weight"].data_ptr()
    assert report.step == 1 and "Adam's moments" in " ".join(report.losses)


def test_latest_names_the_step_of_zero(zero):
    run = zero("zero3-sub-groups")
    assert ckport.steps(run) == [1, 2]
    assert loaded(run) == loaded(run / "global_step1") != loaded(run, step=2)
    (run / "global_step1").rename(run / "best")
    assert "Falling back" in " ".join(ckport.convert(run, "out.pt").losses)
    (run / "latest").write_text("best")
    assert loaded(run) == loaded(run / "best")
    (run / "latest").unlink()
    assert loaded(run) == loaded(run / "global_step2")


def test_frozen_and_tied_parameters_that_zero_does_not_list_come_from_the_module(zero):
    run = zero("zero2")
    whole = loaded(run)
    unlisted = dict.fromkeys(["frozen_param_shapes", "frozen_param_fragments", "shared_params"])
    rewrite(run / "global_step1/mp_rank_00_model_states.pt", lambda tree: tree.update(unlisted))
    assert loaded(run) == whole


def test_padding_between_parameters_is_skipped():
    model = {"module": {}, "param_shapes": [{"a": torch.Size([3]), "b": torch.Size([2, 2])}]}
    torch.save(model, "mp_rank_00_model_states.pt")
    for rank, part in enumerate(torch.arange(8.0).chunk(2)):
        state = {
            "single_partition_of_fp32_groups": [part],
            "partition_count": [2],
            "param_alignment_paddings": [[1, 0]],
        }
        torch.save({"optimizer_state_dict": state}, f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    assert loaded(".") == leaves({"a": torch.arange(3.0), "b": torch.arange(4.0, 8).view(2, 2)})


def test_zeros_model_parallel_ranks_open_side_by_side(zero):
    first, second = zero("zero2") / "global_step1", CORPUS / "ranks/zero1/checkpoint/global_step1"
    wanted = leaves({0: ckport.load(first, into="torch"), 1: ckport.load(second, into="torch")})
    for file in second.iterdir():
        shutil.copy(file, first / file.name.replace("mp_rank_00", "mp_rank_01"))
    assert loaded(first) == wanted


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("zero_pp_rank_2_mp_rank_00_optim_states.pt", "saved by 2 ranks, but there is also zero_pp_rank_2"),
    ],
)
def test_other_layouts_of_zero_are_refused(zero, name, words):
    step = zero("zero2") / "global_step1"
    shutil.copy(step / "zero_pp_rank_0_mp_rank_00_optim_states.pt", step / name)
    with pytest.raises(Error, match=words):
        ckport.open(step)


# Writing DCP


def test_two_ranks_resume_from_what_is_written():
    net = on_ranks.network()
    on_ranks.train(net, optimizer := torch.optim.Adam(net.parameters()))
    model_state, optimizer_state = get_state_dict(net, optimizer)
    torch.save({"model": model_state, "optimizer": optimizer_state, "step": 1, "hooks": {}}, "in.pt")
    assert ckport.convert("in.pt", "checkpoint", dst_format="torch-dcp", strict=True).verified
    run_ranks("resume", Path.cwd())
    on_ranks.train(net, optimizer)
    torch.testing.assert_close(torch.load("resumed.pt"), {"model": net.state_dict(), "step": 1})


def test_entries_are_those_that_torch_would_save():
    tree = {
        "a.b": {3: torch.ones(2, dtype=torch.bfloat16), "none": None, "empty": torch.ones(0, 3)},
        "list": [torch.tensor(1), [2, 3], {"rate": 0.5}, {}],
        "whole": ([torch.ones(1)], "text"),
        "nothing": [],
    }
    dcp.save(tree, checkpoint_id="theirs", no_dist=True)
    ckport.save(tree, "ours", format="torch-dcp")
    for name in ("theirs", "ours"):
        dcp_to_torch_save(name, f"{name}.pt")
    theirs, ours = (dcp.FileSystemReader(name).read_metadata() for name in ("theirs", "ours"))
    assert (ours.state_dict_metadata, ours.planner_data) == (theirs.state_dict_metadata, theirs.planner_data)
    assert not ckport.diff("ours.pt", "theirs.pt") and not ckport.diff("ours", tree)


def test_writing_over_a_checkpoint_of_more_ranks_leaves_none_of_it(copy):
    (copy("no-collectives") / "notes.txt").write_text("mine")
    filled("no-collectives", format="torch-dcp", overwrite=True)
    assert sorted(snapshot("no-collectives")) == [".metadata", "__0_0.distcp", "notes.txt"]


def test_two_paths_with_one_name_are_refused():
    with pytest.raises(Error, match=r"would both be named 'a\.b'"):
        ckport.save({"a.b": 1, "a": {"b": 2}}, "out", format="torch-dcp")


def test_the_half_precision_model_of_stage_2_opens_alone():
    file = CORPUS / "ranks/zero2-bf16/checkpoint/global_step1/mp_rank_00_model_states.pt"
    found = ckport.load(file, transforms=["subtree module"], into="torch")
    expected = torch.load(file, weights_only=True, mmap=True)["module"]
    assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in found)
