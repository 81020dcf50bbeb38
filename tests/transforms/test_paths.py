import codecs
from collections import OrderedDict, namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckport
from support import floats
from trees import applied, exact, refusal, result, trees

A, B, C = floats(2), floats(3), floats(4)
Pair = namedtuple("Pair", ["mu", "nu"])
words = st.text("ab0/\\ é", max_size=3)


@given(trees(words), st.sampled_from(["params", "a/b/0", r"a\/b"]))
def test_subtree_undoes_nest(tree, path):
    assert exact(result(tree, f"nest {path}", f"subtree {path}")) == exact(tree)


@given(trees(words, lists=False))
def test_split_undoes_join(tree):
    assert all(len(path) == 1 for path in applied(tree, "join ."))
    assert exact(result(tree, "join .", "split .")) == exact(tree)


@given(st.lists(st.text("ab.", max_size=4), min_size=1, unique=True))
def test_join_undoes_split(names):
    flat = {f"{name}.w": floats(1, seed=seed) for seed, name in enumerate(names)}
    assert exact(result(flat, "split .", "join .")) == exact(flat)


def test_nest_and_subtree_keep_kinds_and_metadata():
    ckpt = ckport.Checkpoint.from_tree(OrderedDict(state=Pair(A, B))).with_metadata(step=7)
    nested = applied(ckpt, "nest a/b")
    assert dict(nested.kinds) == {("a", "b", *path): kind for path, kind in ckpt.kinds.items()}
    assert applied(nested, "subtree a/b/state").kinds[()].fields == ("mu", "nu")
    assert nested.metadata.step == 7


def test_split_and_join_stay_beneath_at():
    tree = {"model": {"fc.weight": A}, "lr.max": 1}
    nested = result(tree, "split . at=model")
    assert exact(nested) == exact({"model": {"fc": {"weight": A}}, "lr.max": 1})
    assert exact(result(nested, "join . at=model")) == exact(tree)


def test_select_and_drop_are_complements():
    tree = {"params": {"a": {"bias": A, "kernel": B}}, "opt": [C, None], "step": 3}
    assert exact(result(tree, "select **/bias opt")) == exact({"params": {"a": {"bias": A}}, "opt": [C, None]})
    assert exact(result(tree, "drop **/bias opt")) == exact({"params": {"a": {"kernel": B}}, "step": 3})


def test_dropping_from_a_list_does_not_shift_the_rest():
    assert exact(result([A, B, C], "drop 1")) == exact({0: A, 2: C})


def test_a_copy_is_not_tied_to_its_original_but_keeps_its_own_ties():
    ckpt = applied({"online": {"a": A, "b": A}}, "copy online target")
    assert ckpt["target", "a"] is ckpt["target", "b"] is not ckpt["online", "a"]
    assert exact(result(ckpt)["target"]) == exact({"a": A, "b": A})


def test_copy_extends_a_list_and_replaces_only_when_told():
    assert exact(result({"layers": [A, B]}, "copy layers/0 layers/2")) == exact({"layers": [A, B, A]})
    assert exact(result({"layers": [A, B]}, "copy layers/0 layers/1 overwrite=true")) == exact({"layers": [A, A]})


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (r"rename ^module\. ''", {"fc.w": A, "layers": [B, C]}),
        (r"rename module\.(\w+)\. \1/", {"fc": {"w": A}, "layers": [B, C]}),
        ("rename layers blocks", {"module.fc.w": A, "blocks": [B, C]}),
        (r"rename layers/(\d) Dense_\1", {"module.fc.w": A, "Dense_0": B, "Dense_1": C}),
        ("rename module.fc.w layers/2", {"layers": [B, C, A]}),
        ("rename nothing x optional=true", {"module.fc.w": A, "layers": [B, C]}),
    ],
)
def test_rename_substitutes_in_the_text_and_keeps_lists(spec, expected):
    assert exact(result({"module.fc.w": A, "layers": [B, C]}, spec)) == exact(expected)


RULES = "# From DataParallel\n^module\\.  ''\n\n\\.weight$ -> /kernel  # Flax's word\n'my é' mine\n"


@pytest.mark.parametrize(
    "saved",
    [
        RULES.encode(),
        codecs.BOM_UTF8 + RULES.replace("\n", "\r\n").encode(),
        RULES.replace("\n", "\r").replace("  ", "\t").rstrip().encode(),
        RULES.encode("utf-16"),
    ],
    ids=["plain", "bom-crlf", "cr-tabs", "utf-16"],
)
def test_rules_apply_in_order_however_the_file_was_saved(tmp_path, saved):
    (tmp_path / "rules.txt").write_bytes(saved)
    renamed = result({"module.fc.weight": A, "my é": B}, f"rename rules={tmp_path / 'rules.txt'}")
    assert exact(renamed) == exact({"fc": {"kernel": A}, "mine": B})


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"a b\nlonely\n", ["line 2 of", "two words"]),
        (b"a ->\n", ["line 1 of", "two words"]),
        (b"a b\n\n( x\n", ["line 3 of", "not a regular expression"]),
        (b"a b\ntypo x\n", ["line 2 of", "no path matches 'typo'", "'b'"]),
        (b"# nothing\n", ["has no rules"]),
        (b"\xff\x00\x93", ["rules.txt", "line 1 is not UTF-8"]),
    ],
)
def test_a_bad_rule_is_named_by_its_line(tmp_path, saved, message):
    (tmp_path / "rules.txt").write_bytes(saved)
    with refusal(*message):
        applied({"a": A}, f"rename rules={tmp_path / 'rules.txt'}")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("subtree parms", ["no 'parms'", "Did you mean 'params'?"]),
        ("select parms", ["no path matches 'parms'"]),
        ("select", ["needs a pattern"]),
        ("drop **", ["nothing would be left"]),
        ("copy params/a params/b", ["'params/b' exists already", "overwrite=true"]),
        ("rename /[ab] /c", ["'params/a' and 'params/b' would both become 'params/c'"]),
        ("rename ^params ''", ["'/a'", "empty part"]),
        (r"rename a \2", ["cannot replace"]),
        ("rename rules.txt", ["rules=FILE"]),
        ("join .", ["would both become 'params.a'"]),
        ("split .", ["would both become 'params/a'"]),
        ("split ''", ["separator is empty"]),
    ],
)
def test_a_mistake_is_refused_with_its_cause(spec, message):
    with refusal(*message):
        applied({"params": {"a": A, "b": B}, "params.a": C}, spec)


def test_only_bytes_are_renamed_as_blocks_of_gguf():
    errors = {"error": {"Q4_0": floats(1), "F16": floats(1)}}
    assert list(ckport.load(errors, transforms=["rename / ."])) == ["error.Q4_0", "error.F16"]
