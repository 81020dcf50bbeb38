"""The reports for CI, in which names from files stay text."""

import json
from xml.etree import ElementTree

from markdown_it import MarkdownIt

NAME = "<img src=x>|`a`*b*[c](d)&amp;_e_\x1b[31m\n::error::é"
SHOWN = NAME.replace("\x1b", r"\x1b").replace("\n", r"\n")


def test_names_stay_text_in_every_report(archive, tmp_path, monkeypatch):
    (archive / f"old/{NAME}.npz").write_bytes(b"junk")
    (summary := tmp_path / "summary.md").write_text("An earlier step.\n\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    result = archive.run("--json", "--junit", tmp_path / "reports/junit.xml")

    report = json.loads(result.out)
    assert (report["counts"]["converted"], report["counts"]["failed"]) == (3, 1)
    assert report["results"][0]["source"] == f"old/{NAME}.npz"
    assert "\x1b" not in result.err
    assert len(result.err.splitlines()) == 1

    suite = ElementTree.parse(tmp_path / "reports/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["4", "0", "1"]
    assert suite.find("testcase[error]").get("classname") == f"old/{SHOWN}.npz"

    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render(summary.read_text())}</p>")
    assert page[0].text == "An earlier step."
    cells = page.findall("table/tbody/tr")[0]
    assert [[each.tag for each in cell.iter()] for cell in cells] == [["td"], *[["td", "code"]] * 3]
    assert cells[2][0].text == f"old/{SHOWN}.npz"


def test_a_difference_is_a_junit_failure(archive, tmp_path):
    archive.run("--check", "--junit", tmp_path / "junit.xml")
    assert [each.get("type") for each in ElementTree.parse(tmp_path / "junit.xml").iter("failure")] == ["missing"] * 3


def test_a_refused_manifest_replaces_an_earlier_report(archive, tmp_path):
    archive.run("--junit", tmp_path / "junit.xml")
    archive.add("oops = 1")
    assert archive.run("--junit", tmp_path / "junit.xml").status == 2
    assert ["oops" in each.text for each in ElementTree.parse(tmp_path / "junit.xml").iter("error")] == [True]
