"""What a manifest can say, and that a wrong one is refused before anything is written."""

import codecs

import pytest

import ckport
from support import bits, floats, snapshot


def migration(src, dst, more=""):
    return f"[[migration]]\nsrc = '{src}'\ndst = '{dst}'\n{more}\n"


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        (migration("old/a.npz", "x.pt", "transfroms = []"), "no key 'transfroms'. Did you mean 'transforms'?"),
        ("[defualts]", "Did you mean 'defaults'?"),
        ("[defaults]\nplugins = []", "belongs at the top"),
        ("[[migration]]\nsrc = 'old/a.npz'", "migration 2 has no dst"),
        ("to = \u201cnpz\u201d", "curly quotes"),
        ("strict = 'yes'", "strict must be true or false"),
        (migration("old/*.pkl", "x/{stem}.pt"), "src 'old/*.pkl' matches nothing"),
        (migration("old/z.npz", "x.pt"), "there is no old/z.npz"),
        (migration("old/*.npz", "x/{stem}.pt", "exclude = ['*.npz']"), "matches nothing that exclude leaves"),
        (migration("old/*.npz", "x.pt"), "old/a.npz (migration 2) and old/b.npz (migration 2) have one destination"),
        (migration("old/b.npz", "./new/../new/a.safetensors"), "have one destination"),
        (migration("old/a.npz", "old/b.npz"), "old/b.npz is also a source"),
        (migration("old/a.npz", "ckport.lock", "to = 'npz'"), "is also the lock"),
        (migration("old/a.npz", "{stemm}.pt"), "Did you mean 'stem'?"),
        (migration("old/a.npz", "x.pt", "transforms = ['cats float16']"), "Did you mean 'cast'?"),
        (migration("old/a.npz", "x.pt", "transforms = ['subtree']"), "'subtree' needs"),
        (migration("old/a.npz", "x.pt", "from = 'npzz'"), "Did you mean 'npz'?"),
        (migration("old/a.npz", "x/", "to = 'safetensors shrad=1GB'"), "Did you mean 'shard'?"),
        (migration("old/a.npz", "x.unknown"), "does not imply a format"),
        (migration("old/a.npz", "x.pt", "like = 'gone.npz'"), "gone.npz, which does not exist"),
        (migration("old/a.npz", "x", "step = 'all'\nto = 'flax keep=1'"), "Leave out keep="),
        ("dst_options = { key = '${CKPORT_UNSET}' }", "CKPORT_UNSET is not set"),
        ('[[migration]]\nsrc = "old\\*.npz"', "single quotes"),
        ('[[migration]]\nsrc = "old\\new.npz"', "single quotes"),
    ],
)
def test_a_wrong_plan_is_refused_whole(archive, addition, words):
    archive.add(addition)
    before = snapshot(archive.root)
    result = archive.run()
    assert result.status == 2
    assert words in result.err
    assert snapshot(archive.root) == before


def test_every_problem_is_told_at_once(archive):
    archive.add(migration("none/*", "{stem}.pt") + migration("old/*", "x.pt"))
    assert "2 problems" in archive.run().err


def test_a_link_does_not_hide_that_a_destination_is_a_source(archive):
    (archive / "alias").symlink_to("old")
    archive.write(migration("old/*.npz", "alias/{name}"))
    assert "is also a source" in archive.run("--force").err


def test_a_newer_manifest_asks_for_an_upgrade(archive):
    archive.write("version = 2\n" + migration("old/a.npz", "x.pt"))
    assert "Upgrade ckport" in archive.run().err


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f'version = "1"\n{text}'.replace("w b", "w \xa0b ").encode(),
        lambda text: text.replace("/", "\\").encode(),
        lambda text: text.replace("'old", "'./old").replace("'new", "'./new").encode(),
    ],
)
def test_a_manifest_means_the_same_however_it_is_saved(archive, resave):
    text = migration(
        "old/*.npz", "new/{stem}.pt", "exclude = ['old/c.*']\nlike = 'old/c.npz'\ntransforms = ['select w b']"
    )
    archive.write(text)
    assert len(archive.migrate()) == 2
    lock = archive.lock
    (archive / "ckport.toml").write_bytes(resave(text))
    assert archive.migrate() == {}
    assert archive.lock == lock


def test_a_transform_may_name_a_file_with_windows_separators(archive):
    archive.write(migration("old/a.npz", "x.npz", r"transforms = ['average old\b.npz']"))
    archive.migrate()
    assert '"old/b.npz": {' in archive.lock


@pytest.mark.parametrize(
    ("dst", "names"),
    [
        ("new/{stem}.pt", ["new/m.pt", "new/n.v2.pt"]),
        ("new/{name}.pt", ["new/m.pkl.gz.pt", "new/n.v2.npz.pt"]),
        ("new/{relpath}", ["new/m.pkl.gz", "new/x [1]/y/n.v2.npz"]),
        ("new/{reldir}/{stem}.pt", ["new/m.pt", "new/x [1]/y/n.v2.pt"]),
    ],
)
def test_globs_exclusions_and_placeholders(archive, dst, names):
    for name in ("m.pkl.gz", "x [1]/y/n.v2.npz", "tmp/t.npz", "x [1]/bad.npz", ".hidden/h.npz"):
        archive.save(f"deep/{name}", 0)
    (archive / "deep/._m.pkl.gz").write_bytes(b"litter")
    archive.write(migration("deep/**/*.*", dst, "exclude = ['deep/tmp', 'bad.*']"))
    assert list(archive.migrate()) == names
    assert all(bits(ckport.load(archive / name)["w"]) == bits(floats(3)) for name in names)


def test_a_directory_with_brackets_is_taken_as_it_stands(archives):
    archive = archives("clone [1]")
    archive.save("run [2]/m.npz", 0)
    archive.write(migration("run [2]/*.npz", "new/{stem}.pt"))
    assert archive.migrate() == {"new/m.pt": "converted"}


def test_a_tilde_is_the_home_directory_only_where_a_shell_would_say_so(archive, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    archive.save("~draft.npz", 0)
    archive.write(migration("*.npz", "~/new/{stem}.pt"))
    assert archive.migrate() == {"~/new/~draft.pt": "converted"}
    assert bits(ckport.load(tmp_path / "new/~draft.pt")["w"]) == bits(floats(3))
    assert archive.migrate("--check") == {}


def test_the_shards_that_a_glob_matches_are_one_source(archive):
    archive.save("hub/bert/", 0, to="safetensors shard=12")
    archive.write(migration("hub/**/*.safetensors", "new/{stem}.npz"))
    assert archive.migrate() == {"new/bert.npz": "converted"}


def test_a_match_inside_an_orbax_directory_names_its_result(archive):
    archive.save("runs/a", 0, to="orbax")
    archive.write(migration("runs/**/_METADATA", "new/{relpath}.npz"))
    assert archive.migrate() == {"new/a/_METADATA.npz": "converted"}


def test_a_migration_overrides_the_defaults(archive):
    defaults = "[defaults]\ntransforms = ['cast float16']\nto = 'npz'\n"
    archive.write(defaults + migration("old/a.npz", "half") + migration("old/a.npz", "full", "transforms = []"))
    archive.migrate()
    assert [ckport.load(archive / name)["w"].dtype for name in ("half", "full")] == ["float16", "float32"]


def test_like_and_strict_fail_only_the_results_that_break_them(archive):
    ckport.save({"w": floats(4), "b": floats(2)}, archive / "old/b.npz", overwrite=True)
    ckport.save({"w": floats(3), "note": "text"}, archive / "p.pkl")
    archive.add("like = 'old/a.npz'\n" + migration("p.pkl", "p.npz", "strict = true\nto = 'npz record=false'"))
    found = archive.migrate(status=2)
    assert [name for name in found if found[name] == "failed"] == ["new/b.safetensors", "p.npz"]
    assert not (archive / "new/b.safetensors").exists()


@pytest.mark.parametrize("to", ["flax", "orbax", "safetensors"])
def test_every_step_of_a_run_is_a_result_of_its_own(archive, to):
    for step in (9, 10):
        archive.save("runs/a", step, to=f"flax step={step}")
    archive.write(migration("runs/*", "new/{name}", f"step = 'all'\nto = '{to}'"))
    assert archive.migrate() == {"new/a step=9": "converted", "new/a step=10": "converted"}
    archive.save("runs/a", 11, to="flax step=11")
    archive.save("runs/a", 0, to="flax step=9")
    assert archive.migrate() == {"new/a step=9": "converted", "new/a step=11": "converted"}
    assert archive.migrate("--check") == {}
    for step, seed in {9: 0, 10: 10, 11: 11}.items():
        assert bits(ckport.load(archive / "new/a", step=step)["w"]) == bits(floats(3, seed=seed))
    lock = archive.lock
    (archive / "ckport.lock").unlink()
    assert set(archive.migrate().values()) == {"adopted"}
    assert archive.lock == lock


@pytest.mark.parametrize(("step", "numbers"), [("'all'", [9, 10]), ("'latest'", [10]), ("9", [9])])
def test_a_destination_may_name_the_step(archive, step, numbers):
    for number in (9, 10):
        archive.save("run", number, to=f"flax step={number}")
    archive.write(migration("run", "new/{stem}-{step}.npz", f"step = {step}"))
    assert list(archive.migrate()) == [f"new/run-{number}.npz" for number in numbers]
    assert all(bits(ckport.load(archive / f"new/run-{n}.npz")["w"]) == bits(floats(3, seed=n)) for n in numbers)


def test_a_damaged_newest_step_is_a_failure_and_not_a_reason_to_take_an_older_one(archive):
    for step in (9, 10):
        archive.save("run", step, to=f"flax step={step}")
    (archive / "run/checkpoint_10").write_bytes((archive / "run/checkpoint_10").read_bytes()[:20])
    archive.add(migration("run", "x.npz") + migration("run", "{step}.npz"))
    found = archive.migrate(status=2)
    assert [name for name in found if found[name] == "failed"] == ["run", "x.npz"]
    assert len(found) == 5


def test_a_stem_is_without_the_suffixes_of_joblibs_compression(archive):
    import joblib

    for name in ("a.pkl.z", "b.joblib.lz4", "c.pkl.lzma"):
        joblib.dump({"w": floats(3)}, archive / name)
    archive.write(migration("?.*.*", "new/{stem}.npz"))
    assert list(archive.migrate()) == ["new/a.npz", "new/b.npz", "new/c.npz"]
