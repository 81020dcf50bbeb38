"""Reading over HTTP, from servers with and without ranges and index pages."""

import traceback

import pytest

import ckport
from servers import serving
from support import bits, floats

pytestmark = pytest.mark.usefixtures("no_pauses")

TREE = {"a": floats(1 << 18), "b": floats(1 << 18, seed=1), "c": floats(3)}


def same(tree):
    return {key: bits(value) for key, value in tree.items()} == {key: bits(value) for key, value in TREE.items()}


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz", "x.pkl.gz", "x.pt", "a b é#.msgpack"])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_is_read_with_or_without_ranges(tmp_path, name, ranges):
    ckport.save(TREE, tmp_path / name)
    with serving(tmp_path, ranges=ranges) as web:
        assert same(ckport.load(f"{web.url}/{name.replace('#', '%23')}"))
    assert sum("Range" not in each.headers and each.sent > 0 for each in web.log) == (0 if ranges else 1)


def test_only_the_wanted_range_is_fetched(tmp_path):
    ckport.save(TREE, tmp_path / "x.safetensors")
    with serving(tmp_path) as web:
        assert bits(ckport.load(f"{web.url}/x.safetensors", transforms=["subtree c"])) == bits(TREE["c"])
    assert sum(each.sent for each in web.log) < 100_000


def test_shards_are_read_through_their_index_without_a_listing(tmp_path):
    ckport.save(TREE, f"{tmp_path}/hub/", format="safetensors shard=1MB")
    with serving(tmp_path) as web:
        assert same(ckport.load(f"{web.url}/hub/model.safetensors.index.json"))


def test_a_directory_is_read_where_the_server_has_index_pages(tmp_path):
    ckport.save(TREE, tmp_path / "run", format="orbax step=4")
    with serving(tmp_path, index=True) as web:
        assert same(ckport.load(f"{web.url}/run"))


@pytest.mark.parametrize("fault", ["drop", "cut", "short", 503])
def test_a_fault_is_retried(tmp_path, fault):
    ckport.save(TREE, tmp_path / "x.safetensors")
    with serving(tmp_path) as web:
        turns = iter([fault, None, fault, fault])
        web.fault = lambda request: next(turns, None) if request.headers["Range"] != "bytes=0-0" else None
        assert same(ckport.load(f"{web.url}/x.safetensors"))
    assert len(web.faults) == 3


@pytest.mark.parametrize(("status", "words"), [(403, "403 Forbidden"), (503, "503.*Gave up"), (404, "no such file")])
def test_a_refusal_is_named_for_what_it_is(tmp_path, status, words):
    with serving(tmp_path) as web, pytest.raises(ckport.Error, match=words):
        web.fault = lambda request: status
        ckport.load(f"{web.url}/x.safetensors")


def test_a_login_and_a_token_are_sent_and_never_shown(tmp_path):
    ckport.save(TREE, tmp_path / "x.npz")
    with serving(tmp_path) as web:
        url = f"http://me:hunter22@{web.address}/x.npz?token=t0%2Fken"
        texts = [repr(ckport.convert(url, tmp_path / "y.npz"))]
        assert all(each.path.endswith("?token=t0%2Fken") and each.headers["Authorization"] for each in web.log)
        web.fault = lambda request: "drop"
        for fail in lambda: ckport.load(url), lambda: ckport.load(tmp_path / "x.npz", transforms=[f"merge {url}"]):
            with pytest.raises(ckport.Error, match=f"{web.url}/x.npz") as caught:
                fail()
            texts += traceback.format_exception(caught.value)
    assert "hunter22" not in "".join(texts)
    assert "t0%2Fken" not in "".join(texts)


def test_a_web_server_is_not_written_to(tmp_path):
    with serving(tmp_path) as web, pytest.raises(ckport.Error, match="can only be read"):
        ckport.save(TREE, f"{web.url}/x.npz")
    assert {each.method for each in web.log} <= {"GET"}


def test_a_redirect_to_another_server_takes_no_option_along(tmp_path):
    ckport.save(TREE, tmp_path / "x.safetensors")
    options = {"headers": {"X-Api-Key": "secret"}, "client_kwargs": {"headers": {"X-Token": "secret"}}}
    with serving(tmp_path) as front, serving(tmp_path) as mirror:
        front.answer = lambda request, body: (302, {"Location": mirror.url + request.path}, b"")
        assert same(ckport.load(ckport.Location(f"{front.url}/x.safetensors", options)))
    assert all(each.headers["X-Api-Key"] == each.headers["X-Token"] == "secret" for each in front.log)
    assert mirror.log and not [each for each in mirror.log if "secret" in str(each.headers)]


def test_an_index_page_is_fetched_once_however_many_formats_look_at_it(tmp_path):
    ckport.save(TREE, tmp_path / "run", format="orbax step=4")
    with serving(tmp_path, index=True) as web:
        assert ckport.open(f"{web.url}/run/").metadata.step == 4
    assert [each.path for each in web.log].count("/run/") == 1
