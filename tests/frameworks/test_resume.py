"""A run that is saved, converted and loaded with `like=` goes on as if it had never stopped."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import linen as nn
from flax import nnx
from flax.core import FrozenDict, freeze
from flax.training import train_state

import ckport
from support import bits, floats

X, Y = floats(8, 4), floats(8, 2)
ROUTES = [["pt", "safetensors", "orbax"], ["orbax", "safetensors", "pt"], ["msgpack"], ["pkl"], ["npz"]]
routes = pytest.mark.parametrize("route", ROUTES, ids="-".join)


def travel(tree, route, directory):
    places = [directory / f"state.{suffix}" for suffix in route]
    ckport.save(tree, places[0])
    for src, dst in pairwise(places):
        ckport.convert(src, dst)
    return places[-1]


def leaf_bits(tree):
    def plain(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return bits(jax.random.key_data(leaf) if is_key else leaf)

    return [(path, plain(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.5, deterministic=False)(nn.Dense(5, param_dtype=jnp.bfloat16)(x))
        return nn.Dense(2)(x)


class State(train_state.TrainState):
    key: jax.Array


NET, TX = Net(), optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 10)))


def fresh(seed):
    params = freeze(NET.init(jax.random.key(seed), X)["params"])
    return State.create(apply_fn=NET.apply, params=params, tx=TX, key=jax.random.key(seed, impl="rbg"))


@jax.jit
def step(state):
    key, dropout = jax.random.split(state.key)
    grads = jax.grad(lambda p: ((state.apply_fn({"params": p}, X, rngs={"dropout": dropout}) - Y) ** 2).mean())
    return state.apply_gradients(grads=grads(state.params), key=key)


@routes
def test_a_flax_run_resumes_bit_for_bit(tmp_path, route):
    state = step(step(fresh(0)))
    if route == ["npz"]:  # which has no bfloat16
        state = step(jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, state))
    place = travel(state, route, tmp_path)
    templates = [state] if route == ["npz"] else [fresh(1), jax.eval_shape(fresh, 1)]
    for template in templates:
        resumed = ckport.load(place, like=template)
        assert type(resumed) is State and type(resumed.params) is FrozenDict
        assert jax.tree.structure(resumed) == jax.tree.structure(state)
        assert leaf_bits(step(resumed)) == leaf_bits(step(state))


def torch_run(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


def torch_step(run):
    run["optimizer"].zero_grad()
    ((run["model"](torch.from_numpy(X)) - torch.from_numpy(Y)) ** 2).mean().backward()
    run["optimizer"].step()
    run["schedule"].step()


def state_dicts(run):
    return {name: part.state_dict() for name, part in run.items()}


@routes
@pytest.mark.parametrize("warm", [False, True], ids=["new optimizer", "used optimizer"])
def test_a_torch_run_resumes_bit_for_bit(tmp_path, route, warm):
    run, resumed = torch_run(0), torch_run(1)
    for each in [run, run, *[resumed] * warm]:
        torch_step(each)
    found = ckport.load(travel(state_dicts(run), route, tmp_path), like=state_dicts(resumed))
    assert found["model"]._metadata == run["model"].state_dict()._metadata
    for name, part in resumed.items():
        part.load_state_dict(found[name])
    for each in (run, resumed):
        torch_step(each)
    assert leaf_bits(state_dicts(resumed)) == leaf_bits(state_dicts(run))


@routes
def test_an_nnx_run_resumes_bit_for_bit(tmp_path, route):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def advance(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: ((model(X) - Y) ** 2).mean())(model))
        return leaf_bits(nnx.state((model, optimizer)))

    run, resumed = make(0), make(1)
    advance(*run)
    found = ckport.load(travel(nnx.state(run), route, tmp_path), like=nnx.state(resumed))
    assert type(found) is nnx.State and type(found[0]["layers"][1]["mean"]) is nnx.BatchStat
    nnx.update(resumed, found)
    assert advance(*resumed) == advance(*run)


def test_a_weak_scalar_stays_weak_and_an_array_keeps_its_place(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    tree = {"rate": jnp.asarray(0.1), "free": jnp.ones(2), "placed": jax.device_put(jnp.ones(2), sharding)}
    found = ckport.load(travel(tree, ["safetensors"], tmp_path), like=tree)
    assert bits(found["rate"] * jnp.ones(2, jnp.bfloat16)) == bits(tree["rate"] * jnp.ones(2, jnp.bfloat16))
    assert found["placed"].sharding == sharding and not found["free"].committed


def test_parameters_stay_parameters_and_a_meta_model_is_a_template(tmp_path):
    model = torch.nn.Linear(2, 3)
    place = travel(model.state_dict(), ["safetensors"], tmp_path)
    found = ckport.load(place, like=dict(torch.nn.Linear(2, 3, device="meta").named_parameters()))
    assert type(found["weight"]) is torch.nn.Parameter and torch.equal(found["weight"], model.weight)
    assert type(ckport.load(place, like=model.state_dict(), into="jax")["bias"]) is type(jnp.ones(1))


def test_boxes_and_whole_nnx_modules_are_templates(tmp_path):
    layer = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "model")))
    boxed = layer.init(jax.random.key(0), X)
    found = ckport.load(travel(nn.unbox(boxed), ["msgpack"], tmp_path), like=jax.eval_shape(lambda: boxed))
    assert found["params"]["kernel"].names == (None, "model") and leaf_bits(found) == leaf_bits(boxed)
    model = nnx.Linear(4, 2, use_bias=False, rngs=nnx.Rngs(0))
    abstract = nnx.eval_shape(lambda: nnx.Linear(4, 2, use_bias=False, rngs=nnx.Rngs(1)))
    assert bits(ckport.load(travel(model, ["safetensors"], tmp_path), like=abstract)(X)) == bits(model(X))
