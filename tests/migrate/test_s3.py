"""Sources, outputs and the lock on S3."""

import json

import pytest

import ckport
from servers import KEY, SECRET
from support import CORPUS, bits, floats

CASES = sorted(expected.parent for expected in CORPUS.glob("*/*/expected.json"))


@pytest.fixture
def defaults(s3, monkeypatch):
    monkeypatch.setenv("TEST_S3_PASS", SECRET)
    options = f"{{ key = '{KEY}', secret = '${{TEST_S3_PASS}}', endpoint_url = '{s3.options['endpoint_url']}' }}"
    return f"[defaults]\nsrc_options = {options}\ndst_options = {options}\n"


def downloads(s3):
    return [each.path for each in s3.log if "Range" in each.headers and "ckport.lock" not in each.path]


def test_a_runner_with_only_the_manifest_checks_by_size_and_etag(s3, defaults, archive):
    for name in "ab":
        s3.put(f"old/{name}.npz", (archive / f"old/{name}.npz").read_bytes())
    archive.write(
        f"lock = '{s3.url}/ckport.lock'\n{defaults}"
        f"[[migration]]\nsrc = '{s3.url}/old/*.npz'\ndst = '{s3.url}/new/{{stem}}.safetensors'"
    )
    a, b = archive.migrate()
    assert s3.names() == ["ckport.lock", "new/a.safetensors", "new/b.safetensors", "old/a.npz", "old/b.npz"]
    assert not any(text.encode() in s3.get("ckport.lock") for text in (KEY, SECRET, s3.address))

    s3.reset()
    assert archive.migrate("--check") == {}
    assert downloads(s3) == []
    assert {each.method for each in s3.log} == {"GET", "HEAD"}

    lock = json.loads(s3.get("ckport.lock"))  # as if the content had changed behind the same ETag
    lock["results"][a]["outputs"][a]["sha256"] = "0" * 64
    s3.put("ckport.lock", json.dumps(lock).encode())
    assert archive.migrate("--check") == {}
    assert archive.migrate("--check", "--deep", status=1) == {a: "altered"}

    s3.put("old/b.npz", (archive / "old/c.npz").read_bytes())
    assert archive.migrate("--deep") == {a: "adopted", b: "converted"}
    assert bits(ckport.load(s3.at("new/b.safetensors"))["w"]) == bits(floats(3, seed=2))
    s3.put("new/b.safetensors", s3.get("new/a.safetensors"))
    assert archive.migrate("--check", status=1) == {b: "altered"}


def test_credentials_in_urls_reach_no_report(s3, archive, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    url, options = f"s3://{KEY}:{SECRET}@{s3.bucket}", f"{{ endpoint_url = '{s3.options['endpoint_url']}' }}"
    s3.put("a.npz", (archive / "old/a.npz").read_bytes())
    s3.put("b.npz", b"junk")
    archive.write(
        f"[[migration]]\nsrc = '{url}/*.npz'\ndst = '{url}/new/{{stem}}.pt'\nlike = '{url}/a.npz'\n"
        f"transforms = ['average {url}/a.npz']\nsrc_options = {options}\ndst_options = {options}"
    )
    result = archive.run("--json", "--junit", tmp_path / "junit.xml")
    assert [each["status"] for each in json.loads(result.out)["results"]] == ["converted", "failed"]
    said = "".join(
        [*result[1:], archive.lock, *((tmp_path / name).read_text() for name in ("junit.xml", "summary.md"))]
    )
    assert KEY not in said
    assert SECRET not in said


def migrates_and_passes_the_check(archive, cases, home, defaults=""):
    tables = []
    for case in cases:
        source = json.loads((case / "expected.json").read_text())["source"]
        source = case / (source if isinstance(source, str) else source[0])
        tables.append(f"[[migration]]\nsrc = '{source}'\ndst = '{home}/{case.relative_to(CORPUS)}/model.pkl'\n")
        if case.name.startswith("ppo-newest-"):  # that step is damaged, and `migrate` does not fall back by itself
            tables.append("step = 11\n")
    archive.write(defaults + "".join(tables))
    assert list(archive.migrate().values()) == ["converted"] * len(cases)
    assert archive.migrate("--check") == {}


def test_the_whole_corpus_migrates_from_one_manifest(archive):
    assert len(CASES) > 100
    migrates_and_passes_the_check(archive, CASES, "new")
    lock = archive.lock
    (archive / "ckport.lock").unlink()
    assert set(archive.migrate().values()) == {"adopted"}
    assert archive.lock == lock


def test_the_corpus_migrates_to_s3(s3, defaults, archive, request):
    cases = CASES if request.config.getoption("thorough") else CASES[::10]
    migrates_and_passes_the_check(archive, cases, s3.url, defaults)
    assert sum(name.endswith("/model.pkl") for name in s3.names()) == len(cases)
    assert not [name for name in s3.names() if ".ckport-" in name]
