"""A zip or a tar opens as the directory that it holds. The standard library packs them."""

import bz2
import copy
import gzip
import io
import json
import os
import pickle
import shutil
import stat
import subprocess
import tarfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import zstandard

import ckport
from ckport import Damaged, Error, Member
from ckport._io import compression
from ckport._ir import spool
from pages import follow
from servers import serving
from support import CORPUS, ROOT, bits, filled, floats, registry_with, snapshot

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore::ckport.Note")]

ZIP_METHODS = {"zip": zipfile.ZIP_DEFLATED, "stored": zipfile.ZIP_STORED, "bzip2": zipfile.ZIP_BZIP2, "lzma": 14}
KINDS = [*ZIP_METHODS, "tar", "gz", "bz2", "xz", "zst"]


class Link(str):
    """The target of a symbolic link."""


def packed(members, kind="tar"):
    """An archive of bytes and `Link`s by their names."""
    out = io.BytesIO()
    if kind in ZIP_METHODS:
        with zipfile.ZipFile(out, "w") as archive:
            for name, content in members.items():
                info = zipfile.ZipInfo(name)
                info.external_attr = (stat.S_IFLNK if isinstance(content, Link) else stat.S_IFREG) << 16
                archive.writestr(info, content, ZIP_METHODS[kind])
        return out.getvalue()
    with tarfile.open(fileobj=out, mode="w" if kind in ("tar", "zst") else f"w:{kind}") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, Link):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return zstandard.compress(out.getvalue()) if kind == "zst" else out.getvalue()


def pack(name, members, kind="tar"):
    Path(name).write_bytes(packed(members, kind))
    return name


def under(prefix, directory):
    return {prefix + name: content for name, content in snapshot(directory).items()}


def saved(value=1, suffix=".pt"):
    tree = {"a": np.full(4, value, "f4")} if isinstance(value, int) else value
    ckport.save(tree, f"saved{suffix}", overwrite=True)
    return Path(f"saved{suffix}").read_bytes()


def firsts(source, **options):
    """The first element of each tensor."""
    with ckport.open(source, **options) as ckpt:
        return {"|".join(path): tensor.numpy().flat[0] for path, tensor in ckpt.tensors.items()}


def corpus_sources():
    for file in sorted(CORPUS.glob("*/*/expected.json")):
        if isinstance(source := json.loads(file.read_text("utf-8"))["source"], str):
            yield pytest.param(file.parent, source, id=file.parent.relative_to(CORPUS).as_posix())


@pytest.mark.parametrize(("directory", "source"), list(corpus_sources()))
def test_whatever_opens_in_a_directory_opens_in_an_archive(directory, source):
    kind = ("zip", "gz", "stored", "tar")[len(directory.name) % 4]
    pack("packed", {"readme": b"", **under("case/", directory)}, kind)
    assert not ckport.diff(directory / source, f"packed/case/{source}".removesuffix("/."))


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_run_has_its_steps(kind):
    for step in (1, 2, 6):
        filled("run", step, f"orbax step={step}")
    pack("packed", under("./exp/checkpoints/", "run"), kind)
    assert ckport.steps("packed") == ckport.steps("packed/exp/checkpoints") == [1, 2, 6]
    assert ckport.convert("packed", "out.npz", strict=True).step == 6
    assert np.load("out.npz")["a"][0, 0] == 6
    assert firsts("packed", step=2)["a"] == firsts("packed/exp/checkpoints/2")["a"] == 2
    assert firsts("packed", transforms=["average last=3"])["a"] == 3


def test_every_step_takes_one_pass_over_the_compressed_file(monkeypatch):
    for step in (1, 2, 3):
        ckport.save({"w": floats(200, 100, seed=step)}, "run", format=f"orbax step={step}")
    pack("run.tgz", under("", "run"), "gz")
    passes, decompress = [], compression.decompress
    monkeypatch.setattr(compression, "decompress", lambda *given: passes.append(given[2]) or decompress(*given))
    ckport.convert("run.tgz", "out/", dst_format="npz", step="all")
    assert passes.count(None) == 1
    assert bits(np.load("out/checkpoint_2.npz")["w"]) == bits(floats(200, 100, seed=2))


@pytest.mark.parametrize("top", ["", "model/", "/home/me/model/"])
def test_a_model_brings_its_companions(top):
    shutil.copytree(CORPUS / "torch/hf-sharded", "model", ignore=shutil.ignore_patterns("expected*"))
    Path("model/config.json").write_text("{}")
    Path("model/tokenizer.model").write_bytes(floats(50).tobytes())
    litter = {"__MACOSX/model/._config.json": b"\0\5\26\7", f"{top}._config.json": b"\0\5\26\7", ".DS_Store": b"\0"}
    pack("model.zip", under(top, "model") | litter, "zip")
    report = ckport.convert("model.zip", "from-zip/", dst_format="safetensors")
    assert report.losses == ckport.convert("model", "from-directory/", dst_format="safetensors").losses
    assert snapshot("from-zip") == snapshot("from-directory") and "tokenizer.model" in snapshot("from-zip")


def test_a_lone_directory_is_not_taken_for_an_item_of_the_archive():
    run = CORPUS / "trax/trajectories-nested/trajectories"
    assert not ckport.diff(run, pack("in.tar", under("trajectories/", run)))


def test_the_one_checkpoint_among_other_files_keeps_its_own_names():
    pack("asr.nemo", {"./model_config.yaml": b"a: 1", "./model_weights.ckpt": saved(3), "./vocab.txt": b"the"}, "gz")
    report = ckport.convert("asr.nemo", "out.npz")
    assert np.load("out.npz")["a"][0] == 3 and report.source_format == "torch"
    assert report.losses == ("Other members of asr.nemo were left out: model_config.yaml, vocab.txt.",)
    assert ckport.convert("asr.nemo/model_weights.ckpt", "named.npz", strict=True).verified


def test_several_checkpoints_open_under_their_names(cli):
    members = {"data": b'{"gamma": 1}', "policy.pth": saved(1), "more/policy.optimizer.pth": saved(2)}
    pack("agent.zip", {f"agent/{name}": content for name, content in members.items()}, "stored")
    assert firsts("agent.zip") == {"policy.pth|a": 1, "more|policy.optimizer.pth|a": 2}
    status, out, err = cli("inspect", "agent.zip")
    assert status == 0 and out.startswith("agent.zip: zip, holding torch\n") and "left out: agent/data." in err
    assert ckport.steps("agent.zip") == []


@pytest.mark.parametrize("other", ["critic.pt", "critic_100.pt"])
def test_one_numbered_name_makes_no_run(other):
    assert firsts(pack("in.tar", {"actor_100.pt": saved(1), other: saved(2)})) == {"actor_100.pt|a": 1, f"{other}|a": 2}


def test_a_named_format_chooses_among_the_members():
    pack("both.tar", {"a.pt": saved(1), "b.safetensors": saved(2, ".safetensors")})
    assert firsts("both.tar", format="safetensors") == {"a": 2}
    with pytest.raises(Error, match=r"cannot read both\.tar"):
        ckport.open("both.tar", format="flax")


def test_shards_beside_another_checkpoint_count_once():
    filled("weights/x.safetensors", 2, "safetensors shard=64")
    pack("all.tar", {**under("", "weights"), "critic.npz": saved(3, ".npz")})
    report = ckport.convert("all.tar", "out.pkl")
    assert report.tensors == 4 and not any("Other members" in text for text in report.notes)


def test_logs_in_a_run_are_no_loss_but_another_checkpoint_is():
    run = {"run/step_1.pt": saved(1), "run/step_2.pt": saved(2), "run/log.txt": b"loss 3"}
    report = ckport.convert(pack("run.tar", run), "out.npz", strict=True)
    assert report.notes == ("Other members of run.tar were left out: run/log.txt.",)
    (loss,) = ckport.convert(pack("run.tar", {**run, "run/ema.pt": saved(3)}), "other.npz").losses
    assert "run/ema.pt" in loss


def test_several_runs_give_their_latest_steps_and_have_none_together():
    pack("runs.tar", {f"{name}/step_{step}.pt": saved(step) for name in ("a", "b") for step in (1, 2)})
    assert firsts("runs.tar") == {"a|a": 2, "b|a": 2} and firsts("runs.tar", step=1) == {"a|a": 1, "b|a": 1}
    with pytest.raises(Error, match=r"Name a run in it: runs\.tar/a, runs\.tar/b"):
        ckport.convert("runs.tar", "out/", dst_format="npz", step="all")


@pytest.mark.parametrize(("outer", "inner"), [("zip", "gz"), ("tar", "zip"), ("stored", "stored"), ("xz", "tar")])
def test_an_archive_in_an_archive(outer, inner):
    pack("outer", {"inner": packed({"run/step_1.pt": saved(1), "run/step_2.pt": saved(2)}, inner)}, outer)
    assert ckport.steps("outer") == [1, 2]
    assert firsts("outer") == firsts("outer/inner") == firsts("outer/inner/run/step_2.pt") == {"a": 2}
    assert ckport.convert("outer", "out.npz", strict=True).notes == ()


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_a_format_that_is_an_archive_stays_a_format(suffix):
    Path("renamed.zip").write_bytes(saved(1, suffix))
    assert ckport.open("renamed.zip").metadata.format == ckport.open(f"saved{suffix}").metadata.format != "zip"


@pytest.mark.parametrize(("members", "said"), [
    ({}, "zip archive with no checkpoint in it. It holds nothing"),
    ({"a/notes.txt": b"hello"}, "no checkpoint in it. It holds a/notes.txt"),
    ({"m/weights.pt": b"version https://git-lfs.github.com/spec/v1"}, r"  in\.zip/m/weights\.pt: it is a Git LFS"),
    ({"m/model.safetensors": Link("../../blobs/12")}, "links to files that it does not hold.*tar -h"),
])  # fmt: skip
def test_an_archive_without_a_checkpoint_says_what_it_has(members, said):
    with pytest.raises(Error, match=said):
        ckport.open(pack("in.zip", members, "zip"))


def test_an_archive_for_each_rank_is_a_piece():
    for rank in (0, 1):
        pack(f"rank_{rank}.tar", {"model.pt": saved(rank)})
    with pytest.raises(Error, match=r"only a part of a checkpoint. The rest is in rank_1\.tar"):
        ckport.convert("rank_0.tar", "out.npz")


def test_a_missing_member_is_missing():
    with pytest.raises(Error, match=r"in\.tar/b/c\.pt: there is no such file"):
        ckport.open(pack("in.tar", {"a.pt": saved()}) + "/b/c.pt")


# Names and links


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_snapshot_in_a_cache_is_read_through_its_links(kind):
    cache = {
        "models--a--b/blobs/f00": saved(4, ".safetensors"),
        "models--a--b/blobs/ba7": b"{}",
        "models--a--b/refs/main": b"c0ffee",
        "models--a--b/snapshots/c0ffee/model.safetensors": Link("../../blobs/f00"),
        "models--a--b/snapshots/c0ffee/config.json": Link("../../blobs/ba7"),
    }
    report = ckport.convert(pack("cache", cache, kind), "out/", dst_format="torch")
    assert report.losses == ("Other members of cache were left out: models--a--b/refs/main.",)
    assert firsts("out") == {"a": 4} and Path("out/config.json").exists()


def test_hard_links_and_links_to_directories():
    filled("top/100", 5, "orbax")
    Path("top/a.pt").write_bytes(saved(1))
    os.link("top/a.pt", "top/b.pt")
    os.symlink("100", "top/latest")
    with tarfile.open("in.tar", "w") as archive:
        archive.add("top")
        assert archive.getmember("top/b.pt").islnk()
    assert firsts("in.tar/top/b.pt") == {"a": 1} and firsts("in.tar/top/latest")["a"] == 5


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("target", ["../secret.pt", "a/../../secret.pt", "{here}/secret.pt", "link.pt"])
def test_no_link_leads_outside(kind, target):
    Path("secret.pt").write_bytes(saved(9))
    pack("in", {"a/own.pt": saved(1), "link.pt": Link(target.format(here=os.getcwd()))}, kind)
    assert firsts("in") == {"a": 1}
    assert "link.pt" in ckport.convert("in", "out.npz").losses[0]
    with pytest.raises(Error, match="no such file"):
        ckport.open("in/link.pt")


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("name", ["../up.pt", "a/../../up.pt", "a\\..\\..\\up.pt"])
def test_a_name_that_leads_outside_is_refused(kind, name):
    with pytest.raises(Error, match="leads outside"):
        ckport.open(pack("in", {name: saved()}, kind))


def test_a_format_sees_nothing_beside_the_archive():
    filled("x.safetensors")
    index = json.dumps({"weight_map": {"a": "../x.safetensors"}}).encode()
    with pytest.raises(Error, match="leads outside"):
        ckport.open(pack("in.tar", {"model.safetensors.index.json": index}))
    top = ckport.open(pack("in.tar", {"model.safetensors": saved(1, ".safetensors")})).metadata.source
    assert top.names() == ["model.safetensors"] and not (top.parent / "x.safetensors").exists()


def test_loops_of_links_end():
    loops = {f"m/{name}": Link(".") for name in "abcdefgh"}
    pack("in.tar", {"m/model.safetensors": saved(1, ".safetensors"), **loops})
    assert len(list(ckport.open("in.tar").metadata.source.walk())) == 9


def test_names_as_windows_and_macos_store_them():
    with zipfile.ZipFile("windows.zip", "w") as archive:
        info = zipfile.ZipInfo("run\\a.pt")
        info.create_system = 0
        archive.writestr(info, saved(1))
    Path("mac.zip").write_bytes(packed({"mod??le.pt": saved(2)}, "zip").replace(b"mod??le", "modèle".encode()))
    assert firsts("windows.zip/run/a.pt") == {"a": 1} and firsts("mac.zip/modèle.pt") == {"a": 2}


def test_zip64(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    assert b"PK\x06\x06" in Path(pack("in.zip", {"a.npz": saved(1, ".npz"), "b.pt": saved(2)}, "zip")).read_bytes()
    assert firsts("in.zip") == {"a.npz|a": 1, "b.pt|a": 2}


def test_the_last_of_a_repeated_name_counts():
    Path("a.pt").write_bytes(saved(2))
    with tarfile.open(pack("in.tar", {"a.pt": saved(1)}), "a") as archive:
        archive.add("a.pt")
    assert "a.pt more than once" in ckport.convert("in.tar", "out.npz").notes[0] and firsts("out.npz") == {"a": 2}


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_file_has_its_zeros(format):
    if shutil.which("tar") is None or b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout:
        pytest.skip("needs GNU tar")
    array = np.lib.format.open_memmap("w.npy", "w+", "f4", (600_000,))
    array[[0, 300_000]] = 1, 2
    array.flush()
    subprocess.run(["tar", "--sparse", f"--format={format}", "-cf", "in.tar", "w.npy"], check=True)
    assert bits(ckport.load("in.tar")) == bits(np.load("w.npy"))


# Damage and limits


@pytest.mark.parametrize("kind", ["tar", "gz", "zst", "zip"])
def test_a_cut_archive_never_passes_for_one_with_fewer_members(kind):
    whole = packed({"a.pt": saved(1), "b.pt": saved(2)}, kind)
    with tarfile.open(pack("plain", {"a.pt": saved(1), "b.pt": saved(2)})) as archive:
        second = archive.getmember("b.pt").offset
    for length in (second, second + 100, second + 700) if kind == "tar" else (len(whole) // 2, len(whole) - 3):
        Path("cut").write_bytes(whole[:length])
        with pytest.raises(Damaged, match="cannot read cut"):
            ckport.load("cut")


def test_a_broken_header_is_not_the_end_of_a_tar():
    Path("in.tar").write_bytes(packed({"a.pt": saved(1), "b.pt": saved(2)}).replace(b"b.pt\0", b"c.pt\0"))
    with pytest.raises(Damaged, match="header in its tar archive is broken"):
        ckport.open("in.tar")


@pytest.mark.parametrize("kind", ["tar", "stored"])
def test_a_second_archive_and_an_unread_end_are_losses(kind):
    Path("two").write_bytes(packed({"a.pt": saved(1)}, kind) + packed({"b.pt": saved(2)}, kind))
    assert "after the end of the first" in ckport.convert("two", "out.npz").losses[0]

    class Start(ckport.Format):
        def read(self, source):
            return ckport.Checkpoint({("w",): ckport.Tensor.from_range(source, 4, "uint8", (4,))})

    registry = registry_with(lambda registry: registry.add_format("start", Start, magic=b"STRT"))
    pack("in", {"a": b"STRT" + bytes(9004)}, kind)
    assert "last 9,000 bytes" in ckport.convert("in", "other.npz", registry=registry).losses[0]


@pytest.mark.parametrize("transforms", [[], ["select a"]])
def test_a_zips_checksum_covers_a_format_that_has_none(transforms):
    weights = floats(9000)
    whole = packed({"w.safetensors": saved({"a": floats(8000), "b": weights}, ".safetensors")}, "stored")
    Path("in.zip").write_bytes(whole.replace(weights[-2:].tobytes(), bytes(8)))
    with pytest.raises(Damaged, match=r"w\.safetensors' does not match its checksum"):
        ckport.convert("in.zip", "out.npz", transforms=transforms)


def test_an_archive_that_changes_is_an_error():
    with ckport.Conversion(pack("in.tgz", {"a.pt": saved(1)}, "gz"), "out.npz") as conversion:
        conversion.target()
        pack("in.tgz", {"a.pt": saved(2), "b": b""}, "gz")
        with pytest.raises(Error, match="changed while it was being read"):
            conversion.run()


def test_layers_and_links_share_one_limit_on_inflation(monkeypatch):
    monkeypatch.setattr(compression, "_GRACE", 1 << 20)
    monkeypatch.setenv("CKPORT_MAX_INFLATION", "100")
    zeros = bytes(400_000)
    bombs = [
        packed({f"{n}.zip": packed({"z": zeros}, "zip") for n in range(8)}, "zip"),
        packed({f"{n}.bz2": bz2.compress(zeros) for n in range(8)}, "zip"),
        packed({"z": zeros, **{f"link{n}": Link("z") for n in range(8)}}, "gz"),
        gzip.compress(packed({"z": zeros * 8}, "gz")),
    ]
    for bomb in bombs:
        Path("bomb").write_bytes(bomb)
        with pytest.raises(Error, match="CKPORT_MAX_INFLATION"):
            ckport.open("bomb")


def test_the_other_limits(monkeypatch):
    deep = saved()
    for _ in range(110):
        deep = packed({"a": deep}, "stored")
    Path("deep").write_bytes(deep)
    for name in ("deep", pack("long", {"a/" * 200 + "b": b""})):
        with pytest.raises(Error, match="CKPORT_MAX_DEPTH"):
            ckport.open(name)
    pack("many", {str(n): b"" for n in range(30)}), pack("named", {"n" * 3000: b""})
    for name, variable, value in (("many", "CKPORT_MAX_LEAVES", "20"), ("named", "CKPORT_MAX_HEADER", "2000")):
        monkeypatch.setenv(variable, value)
        with pytest.raises(Error, match=variable):
            ckport.open(name)


@pytest.mark.parametrize("target", ["in.tar/out.npz", "in.tar/a/b/out.npz", "in.tar/a.pt"])
def test_nothing_is_written_into_an_archive(target):
    filled("x.npz")
    pack("in.tar", {"a.pt": saved()})
    before = snapshot(".")
    for place in (target, ckport.open("in.tar").metadata.source):
        with pytest.raises(Error, match=r"would be inside the archive in\.tar, and ckport only reads archives"):
            ckport.convert("x.npz", place, overwrite=True)
    assert snapshot(".") == before


# Costs


@pytest.fixture
def spooled(monkeypatch):
    """The size of each write to a temporary file."""
    sizes, append = [], spool.append
    monkeypatch.setattr(spool, "append", lambda chunk: sizes.append(len(chunk)) or append(chunk))
    return sizes


@pytest.mark.parametrize("kind", ["tar", "stored", "zip", "gz"])
def test_a_member_is_unpacked_at_most_once_and_never_in_memory(kind, spooled):
    tree = {f"w{n}": np.resize(floats(2000, seed=n), 100_000) for n in range(60)}
    member = saved(tree, ".safetensors")
    pack("in", {"model.safetensors": member}, kind)
    spooled.clear()
    ckport.open("in").close()
    assert kind == "gz" or sum(spooled) < len(member) / 100
    spooled.clear()
    tracemalloc.start()
    ckport.convert("in", "out.npz", transforms=[lambda ckpt: ckpt.replace(dict(reversed(list(ckpt.items()))))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(spooled) <= (0 if kind in ("tar", "stored") else 1.3 * len(member)) and peak < len(member) * 0.7
    assert bits(np.load("out.npz")["w7"]) == bits(tree["w7"])


@pytest.mark.parametrize("kind", ["tar", "stored"])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_on_a_server_only_what_is_wanted_is_fetched(kind, suffix):
    name = "in.tar" if kind == "tar" else "in.zip"
    pack(name, {f"big{suffix}": saved({"w": floats(1_000_000)}, suffix), "small.pt": saved(2)}, kind)
    with serving(".") as web:
        assert len(ckport.open(f"{web.url}/{name}").tensors) == 2
        assert firsts(f"{web.url}/{name}/small.pt") == {"a": 2}
        assert sum(request.sent for request in web.log) < 1_000_000
        ckport.convert(f"{web.url}/{name}/big{suffix}", "out.npz")
    assert bits(np.load("out.npz")["w"]) == bits(floats(1_000_000))


def test_in_a_bucket(s3):
    s3.put("run.tar.gz", packed({"run/step_1.pt": saved(1), "run/step_2.pt": saved(2)}, "gz"))
    assert ckport.steps(s3.at("run.tar.gz")) == [1, 2]
    assert firsts(s3.at("run.tar.gz/run/step_1.pt")) == {"a": 1}
    with pytest.raises(Error, match="only reads archives"):
        ckport.convert(s3.at("run.tar.gz"), s3.at("run.tar.gz/out.npz"))
    assert s3.names() == ["run.tar.gz"]


@pytest.mark.parametrize("kind", ["tar", "stored", "zip", "gz"])
def test_recipes_pickle(kind):
    ckport.save({"w": floats(300, 200), "b": floats(3)}, "model/", format="safetensors")
    Path("model/config.json").write_text("{}")
    with ckport.open(pack("in", under("model/", "model"), kind)) as ckpt:
        sent, copied = pickle.dumps(ckpt), copy.deepcopy(ckpt)
    assert kind == "gz" or len(sent) < 20_000
    for each in (pickle.loads(sent), copied):
        assert bits(each["w",].numpy()) == bits(floats(300, 200))
        assert each.metadata.source.names() == ["config.json", "model.safetensors"]


# Other parts


@pytest.mark.skipif(shutil.which("tar") is None, reason="needs tar")
def test_the_page():
    shutil.copytree(ROOT / "examples", "examples")
    follow("docs/archives.md")
    assert ckport.open("agent.safetensors")["worker", "kernel"].shape == (40, 30)


@pytest.mark.parametrize(("src", "result"), [("*.tar.gz", "run"), ("run.tar.gz/run/step_1.pt", "step_1")])
def test_migrate_fingerprints_the_archive(cli, src, result):
    pack("run.tar.gz", {"run/step_1.pt": saved(1)}, "gz")
    Path("ckport.toml").write_text(f'[[migration]]\nsrc = "{src}"\ndst = "new/{{stem}}.npz"\n')
    assert cli("migrate").status == cli("migrate", "--check").status == 0
    lock = Path("ckport.lock").read_text()
    assert '"run.tar.gz"' in lock and os.getcwd() not in lock
    pack("run.tar.gz", {"run/step_1.pt": saved(2)}, "gz")
    assert cli("migrate", "--check").status == 1
    assert cli("migrate").status == 0 and firsts(f"new/{result}.npz") == {"a": 2}


def test_a_plugin_adds_a_type_of_archive():
    def members(data):
        return [Member("run/step_7.pt", data.size - 4, lambda: data.slice(4))]

    registry = registry_with(lambda registry: registry.add_archive("box", members, magic=b"BOX!"))
    Path("in.box").write_bytes(gzip.compress(b"BOX!" + saved(7)))
    assert ckport.steps("in.box", registry=registry) == [7] and firsts("in.box", registry=registry) == {"a": 7}


class Framed(ckport.Format):
    """A plugin's format whose files merely start as compressed ones do."""

    def read(self, source):
        return ckport.Checkpoint({"size": source.data().size})


@pytest.mark.parametrize("start", [zlib.compress(b"header"), b"BZh", b"\x1f\x8b\x08"])
def test_a_file_that_a_format_claims_is_not_unpacked_in_search_of_an_archive(start):
    Path("a.framed").write_bytes(start.ljust(100, b"\xff"))
    registry = registry_with(lambda registry: registry.add_format("framed", Framed, suffixes=[".framed"]))
    assert ckport.load("a.framed", registry=registry) == {"size": 100}
    with pytest.raises(Damaged, match="stream is broken"):
        ckport.load("a.framed")


def test_an_archive_of_several_checkpoints_is_a_template_that_can_be_missed():
    ckport.save({"w": floats(2)}, "a.pt")
    Path("both.tar").write_bytes(packed(dict.fromkeys(["actor.pt", "critic.pt"], Path("a.pt").read_bytes())))
    with pytest.raises(Error, match=r"does not fit both\.tar: 2 missing, 1 unexpected"):
        ckport.load("a.pt", like="both.tar")


def test_the_plugin_of_an_archive_has_a_part_in_the_result():
    def members(data):
        return [Member("a.npy", data.size - 4, lambda: data.slice(4))]

    np.save("a.npy", floats(2))
    Path("a.box").write_bytes(b"BOX!" + Path("a.npy").read_bytes())
    registry = registry_with(lambda registry: registry.add_archive("box", members, magic=b"BOX!"))
    for source, origins in (("a.box", {"ckport", registry.archives["box"].origin}), ("a.npy", {"ckport"})):
        with ckport.Conversion(source, "a.npz", registry=registry) as conversion:
            assert conversion.plugins() == origins
