"""The docs' commands and code run, and do what the text says."""

import os
import re
import shutil

import ckport
import public_api
from pages import follow
from support import ROOT


def test_the_reference_runs_and_has_every_public_name(here):
    shutil.copytree(ROOT / "examples", "examples")
    scope = follow("docs/api.md")
    assert scope["kernel"].ndim == 4 and scope["read"] == ["checkpoint_10"] and os.path.isfile("model.npz")
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in ckport.__all__ if not re.search(rf"[`\n@]{name}\b", page)] == []


def test_the_reference_has_the_members_of_what_plugins_implement_and_tools_use():
    pages = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("api", "ir"))
    tools = [ckport.Conversion, ckport.Input, ckport.Holds, ckport.Metadata]
    bases = [ckport.Command, ckport.Format, ckport.Framework, ckport.Store, ckport.StoreReader, ckport.StoreWriter]
    names = [name for cls in tools + bases for name in public_api.members(cls)] + ckport.text.__all__
    assert [name for name in names if not name.startswith("_") and not re.search(rf"[`.]{name}\b", pages)] == []


def test_the_files_that_a_contributor_is_shown_are_there():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    absent = {name for name in names if not (ROOT / name).exists() and not (ROOT / "core/ckport" / name).exists()}
    assert absent == {"run/", "tests/corpus/FAMILY/CASE/"}


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []


def test_no_link_is_broken():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                page,
                anchor,
            )
