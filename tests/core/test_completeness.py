"""A piece of a checkpoint does not pass for the whole, and what is left out is a loss."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckport
from ckport import Error
from support import CORPUS, ROOT, filled, floats

pytestmark = pytest.mark.usefixtures("here")

PIECES = [
    "consolidated.{:02}.safetensors",
    "rank_{}.npz",
    "model_world_size_2_rank_{}.npz",
    "shard_{}.pt",
    "weights_shard{}.npz",
    "model.part{}.safetensors",
    "step_10_rank_{}.npz",
    "mp_rank_{:02}/model.npz",
    "flax_model-{:05}-of-00002.msgpack",
]


@pytest.mark.parametrize("name", PIECES)
def test_a_piece_is_refused_unless_it_is_asked_for(name):
    for rank in (0, 1):
        filled(f"model/{name.format(rank)}", rank)
    piece = f"model/{name.format(1)}"
    with pytest.raises(Error):
        ckport.convert("model", "out.npz")
    with pytest.raises(Error, match=r"only a part of a checkpoint.*src_format=.partial=true"):
        ckport.convert(piece, "out.npz")
    with pytest.warns(ckport.Note, match="only a part"):
        assert ckport.load(piece)["a"][0, 0] == 1
    assert ckport.convert(piece, "out.npz", src_format="partial=true", strict=True).verified


@pytest.mark.parametrize(
    "names",
    [
        "consolidated.00.pth",
        "model_world_size_1_rank_0.pt",
        "lora_rank_8.pt lora_rank_16.pt",
        "export_tp1.pt export_tp2.pt",
        "fold-1-of-5.pt",
        "counterpart_0.pt counterpart_1.pt",
    ],
)
def test_a_whole_checkpoint_is_not_taken_for_a_piece(names):
    for name in names.split():
        filled(name)
    assert ckport.convert(names.split()[0], "out.npz").notes == ()


def test_a_rank_whose_name_counts_the_others_is_a_piece_without_them():
    filled("model_world_size_4_rank_0.npz")
    with pytest.raises(Error, match="one of 4 files"):
        ckport.convert("model_world_size_4_rank_0.npz", "out.npz")


def test_pieces_that_a_transform_joins_are_not_refused():
    filled("shard_0.pt", names="ab")
    filled("shard_1.pt", names="cd")
    assert ckport.convert("shard_0.pt", "out.npz", transforms=["merge shard_1.pt"]).tensors == 4


@pytest.mark.parametrize("name", ["model_{:05}.safetensors", "weights_{}.pt", "{}.npz"])
def test_numbered_files_with_no_name_in_common_are_no_steps(name):
    for number, names in enumerate(["ab", "cd"]):
        filled(f"model/{name.format(number)}", names=names)
    with pytest.raises(Error, match="shards of one checkpoint"):
        ckport.open("model")


@pytest.mark.parametrize(("numbers", "is_loss"), [((1, 2), True), ((100, 200), False)])
def test_a_guess_at_steps_is_noted(numbers, is_loss):
    for number in numbers:
        filled(f"run/actor_{number}.pt")
    report = ckport.convert("run", "out.npz")
    assert "prefix=actor_" in report.notes[0] and bool(report.losses) == is_loss
    assert not ckport.convert("run", "again.npz", src_format="prefix=actor_").notes


WEIGHTS = floats(40, 30)


@pytest.mark.parametrize("hidden", [WEIGHTS.tobytes(), pickle.dumps(WEIGHTS, 0), [row.tobytes() for row in WEIGHTS]])
def test_bytes_alone_give_no_empty_result(hidden):
    Path("agent.pkl").write_bytes(pickle.dumps({"worker": hidden, "episodes": 3}))
    for name in ("out.safetensors", "out.npz", "out.orbax"):
        with pytest.raises(Error, match=r"no tensors.*bytes at 'worker"):
            ckport.convert("agent.pkl", name)
    for name in ("out.pt", "out.pkl"):
        assert ckport.convert("agent.pkl", name, strict=True).verified


@pytest.mark.parametrize("hidden", [WEIGHTS.tobytes(), pickle.dumps(WEIGHTS, 0), pickle.dumps(floats(4))])
def test_bytes_beside_tensors_are_a_loss_that_the_closing_line_counts(cli, hidden):
    Path("agent.pkl").write_bytes(pickle.dumps({"worker": hidden, "w": floats(9000)}))
    status, out, err = cli("convert", "agent.pkl", "out.safetensors")
    assert status == 0 and out.endswith("verified, 1 loss)\n") and "'worker' may hold weights" in err
    assert ckport.convert("agent.pkl", "less.safetensors", transforms=["drop worker"], strict=True).verified


@pytest.mark.parametrize("value", [bytes(range(200)), b"the cat sat on the mat\n" * 200])
def test_keys_and_text_as_bytes_are_no_loss(value):
    ckport.save({"w": floats(2), "extra": value}, "in.pkl")
    assert ckport.convert("in.pkl", "out.safetensors", strict=True).verified


def test_tensorflows_object_graph_is_no_loss():
    graph = ("_CHECKPOINTABLE_OBJECT_GRAPH",)
    indexes = [index for index in sorted((CORPUS / "tensorflow").rglob("*.index")) if graph in ckport.open(index)]
    assert indexes
    for index in indexes:
        add_weight = [lambda ckpt: ckpt.replace({graph: ckpt[graph], ("w",): ckport.Tensor.from_array(floats(2))})]
        assert ckport.convert(index, "out.safetensors", transforms=add_weight, dry_run=True).losses == ()


def unmark(step):
    for marker in Path(step).rglob("commit_success.txt"):
        marker.unlink()


def test_orbax_finds_what_is_written_where_it_needs_a_commit_file():
    import orbax.checkpoint as ocp

    report = filled("run", 1, "orbax step=5")
    assert report.files[-1] == "5/commit_success.txt"
    atomicity = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
    options = ocp.CheckpointManagerOptions(atomicity_options=atomicity, cleanup_tmp_directories=True)
    manager = ocp.CheckpointManager(os.path.abspath("run"), options=options)
    assert manager.all_steps() == [5] and manager.restore(5)["a"][0, 0] == 1


def test_an_unmarked_step_after_a_marked_one_is_unfinished():
    for step in (1, 2, 3, 4):
        filled("run", step, f"orbax step={step}")
    unmark("run/2"), unmark("run/4")
    assert ckport.steps("run") == [1, 3]
    report = ckport.convert("run", "out.npz")
    assert report.step == 3 and "run/4 was skipped" in report.notes[0]
    for source, step in (("run", 4), ("run/4", None)):
        with pytest.raises(Error, match=r"did not finish.*partial=true"):
            ckport.convert(source, "four.npz", step=step)
    assert ckport.convert("run", "four.npz", step=4, src_format="partial=true").step == 4
    assert filled("run", 5, "orbax step=5 keep=2").pruned == ("run/1",)


def test_steps_that_never_had_a_marker_are_finished():
    for step in (1, 2):
        filled("old", step, f"orbax step={step}")
        unmark(f"old/{step}")
    assert ckport.steps("old") == [1, 2]
    filled("mixed", 1, "orbax step=1")
    shutil.copytree(ROOT / "tests/stored/record-1.orbax", "mixed/2")
    assert ckport.steps("mixed") == [1, 2]


def shown(cli, tree):
    ckport.save(tree, "in.pt", overwrite=True)
    return [line.split()[0] for line in cli("inspect", "in.pt").out.splitlines()[1:-1]]


def test_inspect_folds_only_a_layers_index_and_shows_its_range(cli):
    def flat(names):
        return {name: np.ones(2) for name in names}

    names = [f"layers.{i}.w{n}" for i in range(12) for n in (1, 2, 3, 4)]
    assert shown(cli, flat(names)) == [f"layers.{{0..11}}.w{n}" for n in (1, 2, 3, 4)]
    assert shown(cli, flat(f"h.{i}.experts.{e}.w" for i in range(4) for e in range(8))) == ["h.{0..3}.experts.{0..7}.w"]
    assert shown(cli, flat(f"Dense_{i}" for i in (0, 1, 2, 3, 5, 7))) == ["Dense_{0..3}", "Dense_5", "Dense_7"]
    assert len(shown(cli, flat(f"resnet_{depth}" for depth in (18, 34, 50, 101)))) == 4


MINE = """
import ckport, numpy as np
class Mine:
    def read(self, source):
        return ckport.Checkpoint.from_tree({"w": np.zeros(3)})
@ckport.hookimpl
def ckport_register(registry):
    registry.add_format("mine", Mine, suffixes=[".mine"], magic=b"\\x93NUMPY")
"""


def test_a_result_is_stale_when_another_format_reads_its_source(cli):
    ckport.save(floats(3), "a.mine", format="npy")
    Path("mine.py").write_text(MINE)
    Path("ckport.toml").write_text('[[migration]]\nsrc = "a.mine"\ndst = "a.safetensors"\n')
    assert cli("migrate").status == 0
    assert "was read as npy, and is now read as mine" in cli("migrate", "--check", "--plugin", "mine.py").out
    lock = json.loads(Path("ckport.lock").read_text())
    del lock["results"]["a.safetensors"]["readers"]  # as the first release wrote it
    Path("ckport.lock").write_text(json.dumps(lock))
    assert cli("migrate", "--check", "--deep", "--plugin", "mine.py").status == 0
