"""`flax.optim` no longer installs, so its update rules are written out here, and real optax is held against them."""

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import ckport
from support import CORPUS, floats
from trees import applied, exact, notes, refusal, result

RATE, DECAY = 0.1, 0.3


def gradient_descent(step, param, grad, slots):
    return param - RATE * grad, {}


def momentum(step, param, grad, slots):
    velocity = 0.9 * slots.get("momentum", 0) + grad
    return param - RATE * velocity, {"momentum": velocity}


def adam(step, param, grad, slots, weight_decay=0.0):
    mean = 0.9 * slots.get("grad_ema", 0) + 0.1 * grad
    square = 0.999 * slots.get("grad_sq_ema", 0) + 0.001 * grad**2
    change = mean / (1 - 0.9 ** (step + 1)) / (np.sqrt(square / (1 - 0.999 ** (step + 1))) + 1e-8)
    return param - RATE * change - RATE * weight_decay * param, {"grad_ema": mean, "grad_sq_ema": square}


def adam_with_decay(*arguments):
    return adam(*arguments, weight_decay=DECAY)


def is_rate_at_three(count):
    return RATE * (count == 3)


@pytest.mark.parametrize(
    ("rule", "tx", "options"),
    [
        (gradient_descent, optax.sgd(RATE), ""),
        (gradient_descent, optax.sgd(is_rate_at_three), "schedule=true"),
        (momentum, optax.sgd(RATE, momentum=0.9), ""),
        (adam, optax.adam(RATE), ""),
        (adam, optax.adam(is_rate_at_three), "schedule=true"),
        (adam_with_decay, optax.adamw(RATE, weight_decay=DECAY), "adamw=true"),
    ],
)
@pytest.mark.filterwarnings("ignore::ckport.Note")
def test_the_next_update_is_the_old_optimizers(tmp_path, rule, tx, options):
    linen = {"Conv_0": "Conv_0", "Dense_1": "Dense_0", "Dense_2": "Dense_1"}
    params = {name: floats(3, seed=seed) for seed, name in enumerate(linen)}
    slots = {name: {} for name in linen}

    def update(step):
        grads = {name: floats(3, seed=100 + 10 * step + seed) for seed, name in enumerate(linen)}
        for name in linen:
            params[name], slots[name] = rule(step, params[name], grads[name], slots[name])
        return {linen[name]: {"w": grads[name]} for name in linen}

    for step in range(3):
        update(step)
    target, states = ({name: {"w": each[name]} for name in linen} for each in (params, slots))
    old = {"optimizer": {"target": target, "state": {"step": np.array(3, "i4"), "param_states": states}}}
    (tmp_path / "old.msgpack").write_bytes(serialization.msgpack_serialize(old))
    ckport.convert(tmp_path / "old.msgpack", tmp_path / "new.msgpack", transforms=[f"optim-to-optax {options}"])

    fresh = TrainState.create(apply_fn=None, params={name: {"w": floats(3)} for name in linen.values()}, tx=tx)
    resumed = serialization.from_bytes(fresh, (tmp_path / "new.msgpack").read_bytes()).apply_gradients(grads=update(3))
    assert resumed.step == 4
    for name in linen:
        np.testing.assert_allclose(resumed.params[linen[name]]["w"], params[name], atol=1e-5)


@pytest.mark.filterwarnings("ignore::ckport.Note")
@pytest.mark.parametrize(
    ("source", "tx"),
    [
        ("flax/v0.3-optim/run", optax.adam(RATE)),
        ("pickle/jax0.2-flax-optimizer/optimizer.pkl.bz2", optax.adam(RATE)),
        ("prelinen/trainstate-batchnorm/run", optax.sgd(RATE, momentum=0.9)),
        ("prelinen/batch-stats-in-second-block-only/run", optax.sgd(RATE)),
    ],
)
def test_a_real_state_gets_the_structure_and_classes_of_optax(source, tx):
    with ckport.open(CORPUS / source, transforms=["optim-to-optax"]) as ckpt:
        ours = ckpt.subtree("opt_state")
        theirs = ckport.Checkpoint.from_tree(jax.device_get(tx.init(result(ckpt)["params"])))
        assert {path: str(leaf) for path, leaf in ours.items()} == {path: str(leaf) for path, leaf in theirs.items()}
        assert ours.kinds[()] == theirs.kinds[()] and ours.kinds.get((0,)) == theirs.kinds.get((0,))


def state(*modules, step=1, slots=None, **rest):
    target = {name: {"w": floats(2, seed=seed)} for seed, name in enumerate(modules)}
    states = {name: {"w": slots or {}} for name in modules}
    return {"optimizer": {"target": target, "state": {"step": step, "param_states": states}}, **rest}


@pytest.mark.parametrize(
    ("modules", "options", "expected"),
    [
        (["Conv_0", "Dense_1", "layer_1"], "", ["Conv_0", "Dense_0", "layer_0"]),
        (["Conv_0", "Dense_1"], "renumber=false", ["Conv_0", "Dense_1"]),
        (["layer_1", "layer_3"], "", ["layer_1", "layer_3"]),
        (["Block_2", "Conv_0", "Dense_0"], "", ["Block_2", "Conv_0", "Dense_0"]),
        (["layer_1", "layer_3"], "renumber=true", ["layer_0", "layer_1"]),
    ],
)
def test_only_names_that_are_pre_linen_are_renumbered(modules, options, expected):
    assert list(result(state(*modules), f"optim-to-optax {options}")["params"]) == expected


def test_linen_statistics_are_kept_and_what_is_left_out_is_a_loss():
    stats = {"bn_1": {"mean": floats(2)}}
    old = state("bn_1", model_state={"batch_stats": stats, "cache": {"k": floats(1)}}, epoch=0, scale=None)
    assert exact(result(old, "optim-to-optax")["batch_stats"]) == exact(stats)
    assert notes(old, "optim-to-optax") == {"optim-to-optax left out 'epoch', 'model_state/cache'.": True}


def test_the_train_state_keeps_its_step_and_adam_gets_the_optimizers():
    old = state("w", step=np.int64(2), slots={"grad_ema": floats(2), "grad_sq_ema": floats(2)}) | {"step": 10}
    new = result(old, "optim-to-optax")
    assert exact([new["step"], new["opt_state"][0]["count"]]) == exact([10, np.int32(2)])


def test_a_norm_without_parameters_still_takes_its_number():
    first, second = {"mean": floats(1)}, {"mean": floats(2)}
    old = state("Dense_0", "BatchNorm_2", model_state={"/BatchNorm_1": first, "/BatchNorm_2": second})
    variables = result(old, "linen-variables")
    assert list(variables["params"]) == ["BatchNorm_1", "Dense_0"]
    assert exact(variables["batch_stats"]) == exact({"BatchNorm_0": first, "BatchNorm_1": second})


@pytest.mark.parametrize(
    ("tree", "spec", "message"),
    [
        ({"Dense_0": {"w": floats(1)}}, "linen-variables", ["no flax.optim optimizer", "pre-linen"]),
        (state("a", critic=state("b")["optimizer"]), "optim-to-optax", ["several optimizers", "'critic'"]),
        (state("a", slots={"v_row": floats(2)}), "optim-to-optax", ["slots (v_row)"]),
        (state("a", slots={"momentum": floats(3)}), "optim-to-optax", ["'a/w' is float32[2]", "float32[3]"]),
        (state("a", step=np.ones(8, "i4")), "optim-to-optax", ["replicated", "index 0"]),
        (state("a"), "optim-to-optax adamw=true", ["needs Adam's state"]),
        (
            state("Conv_0", "BatchNorm_0", model_state={"/BatchNorm_1": {"mean": floats(1)}}),
            "linen-variables",
            ["Leave out pre-linen"],
        ),
    ],
)
def test_what_cannot_be_resumed_is_refused(tree, spec, message):
    with refusal(*message):
        applied(tree, spec)
