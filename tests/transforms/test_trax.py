import hashlib
import itertools
import json

import jax
import pytest

import ckport
from support import CORPUS, floats
from trees import applied, exact, refusal, result


@pytest.mark.parametrize(
    ("case", "weights"),
    [
        ("v1.1-transplant", (0, 0)),
        ("v1.2-transplant-serialized", (0, 0)),
        ("v1.2-transplant-two-towers", (0, 0)),
        ("v1.4-transplant-flat", ("flat_weights",)),
    ],
)
def test_the_weights_become_what_trax_makes_and_the_rest_of_the_policy_stays(case, weights):
    expected = json.loads((CORPUS / "trax" / case / "expected-transplant.json").read_text())
    policy, world = (CORPUS / "trax" / case / name for name in expected["source"])
    with ckport.open(policy) as before, ckport.open(world, transforms=[f"transplant into='{policy}'"]) as after:
        tensors = after.subtree(weights).tensors
        hashes = {path: hashlib.sha256(tensor.data.read()).hexdigest() for path, tensor in tensors.items()}
        assert hashes == {tuple(tensor["path"]): tensor["sha256"] for tensor in expected["tensors"]}
        assert len(set(tensors.values())) == len(tensors), "two towers train apart, so they are not tied"

        rest = f"drop {ckport.path_text(weights)}"
        assert exact(result(after, rest)) == exact(result(before, rest))
        assert (list(after), after.kinds) == (list(before), before.kinds)
        assert (after.metadata.layout, after.metadata.step) == (before.metadata.layout, before.metadata.step)


def decoder(seed, *, blocks=1, length=8):
    seeds = itertools.count(100 * seed)

    def w(*shape):
        return floats(*shape, seed=next(seeds))

    def block():
        return [[w(4), w(4)], (), [[w(4, 4), w(4)], [w(4, 4), w(4)]], [w(4, 6), w(6)], [w(6, 4), w(4)]]

    return [w(5, 4), (), w(length, 4), *(block() for _ in range(blocks)), [w(4), w(4)]]


HEAD = [floats(4, 5), floats(5)]
WORLD = {"weights": [(), *decoder(1), HEAD], "slots": [(), *decoder(2), HEAD]}


def flat(weights):
    return {"flat_weights": jax.tree.leaves(weights)}


@pytest.fixture
def into(tmp_path):
    def spec(policy, options=""):
        ckport.save(policy, tmp_path / "policy.safetensors", overwrite=True)
        return f"transplant into='{tmp_path / 'policy.safetensors'}' {options}"

    return spec


@pytest.mark.parametrize("tail", [[], [()]], ids=["no-log-softmax", "log-softmax"])
def test_without_a_policy_it_gives_the_decoder(tail):
    weights = [(), *decoder(1), HEAD, *tail]
    assert exact(result({"weights": [(), (), weights]}, "transplant")) == exact(decoder(1))
    assert exact(result(flat(weights), "transplant")) == exact(jax.tree.leaves(decoder(1)))


def test_flat_and_nested_weights_fit_each_other(into):
    heads = [floats(4, 2), floats(2)]
    assert exact(result(WORLD, into(flat([decoder(3), heads])))) == exact(flat([decoder(1), heads]))
    assert exact(result(flat(WORLD["weights"]), into([decoder(3), heads]))) == exact([decoder(1), heads])


def test_lists_that_went_through_msgpack_are_still_layers(tmp_path):
    ckport.save({"weights": [(), *decoder(1, blocks=9), HEAD]}, tmp_path / "world.msgpack")
    alone = ckport.load(tmp_path / "world.msgpack", transforms=["transplant"])
    assert exact([alone["0"], alone["12"]["1"]]) == exact([decoder(1)[0], decoder(1, blocks=9)[-1][1]])
    assert len(alone) == 13


def test_at_settles_a_policy_with_several_decoders(into):
    policy = {"actor": decoder(3), "critic": decoder(4)}
    with refusal("'actor', 'critic'", "at=PATH"):
        applied(WORLD, into(policy))
    assert exact(result(WORLD, into(policy, "at=critic"))) == exact({"actor": decoder(3), "critic": decoder(1)})
    assert exact(result(WORLD, into([decoder(3), decoder(4)], "at=0"))) == exact([decoder(1), decoder(4)])


def test_at_settles_a_source_with_several_models():
    models = {"a": WORLD["weights"], "b": WORLD["slots"]}
    with refusal("several TransformerLMs", "'a', 'b'"):
        applied(models, "transplant")
    assert exact(result(models, "transplant at=b")) == exact(decoder(2))


@pytest.mark.parametrize("layout", [lambda weights: {"weights": weights}, flat], ids=["nested", "flat"])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"length": 16}, ["the decoder has float32[8, 4] at 'weights/3'", "the policy has float32[16, 4]"]),
        ({"blocks": 2}, ["ends with float32[4]", "goes on with float32[4, 4]"]),
        ({"blocks": 0}, ["goes on with float32[4, 4]", "ends with float32[4]"]),
    ],
)
def test_a_policy_of_another_size_is_refused_with_both_shapes(into, layout, sizes, message):
    with refusal(*message):
        applied(WORLD, into(layout([decoder(3, **sizes)])))


@pytest.mark.parametrize("source", [{"weights": [decoder(1), [HEAD]]}, flat(decoder(1)), flat([HEAD, HEAD])])
def test_a_source_that_is_no_language_model_is_refused(source):
    with refusal("no TransformerLM"):
        applied(source, "transplant")
