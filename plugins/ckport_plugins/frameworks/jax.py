"""The bridge to JAX. Flax, Optax and the rest need no word here, because their classes are pytrees."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from ckport import Error, Framework, Kind, Node, Tensor, dtypes


class Jax(Framework):
    def expand(self, value: Any) -> Any:
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
            return _tensor(value)
        if isinstance(value, tuple | list) or jax.tree_util.all_leaves([value]):
            return NotImplemented
        children, name = _one_level(value)[0], f"{type(value).__module__}.{type(value).__qualname__}"
        if not isinstance(value, Mapping):
            return Node(Kind("object", name), children)
        return Node(Kind("dict", name), {key: children[key] for key in value if key in children} | children)

    def rebuild(self, like: Any, content: Any) -> Any:
        if isinstance(content, dict):
            children, structure = _one_level(like)
            return structure.unflatten([content[key] for key in children])
        if _is_key(like):
            array = jax.random.wrap_key_data(self.from_numpy(content), impl=_key_impl(like))
        elif _stays_weak(like, content):
            array = jax.numpy.asarray(content.item())
        else:
            _check(content)
            array = content
        # Committing an array to the default device would keep `jit` from moving it to the others.
        return jax.device_put(array, like.sharding if getattr(like, "committed", True) else None)

    def from_numpy(self, array: Any) -> Any:
        _check(array)
        return jax.device_put(array)


def _check(array: Any) -> None:
    name = array.dtype.name
    if name not in dtypes.STANDARD and not (name in dtypes.EXTENDED and hasattr(jax.numpy, name)):
        raise Error(f"JAX has no arrays of {name}", remedy="Drop them with a transform, or load into NumPy.")
    if (narrow := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
        raise Error(
            f"JAX would narrow {name} to {narrow}",
            remedy=f"Call jax.config.update('jax_enable_x64', True) first, or apply the transform 'cast {narrow} "
            "PATTERN'.",
        )


def _tensor(value: Any) -> Tensor:
    is_key = _is_key(value)
    if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
        form = jax.eval_shape(jax.random.key_data, value) if is_key else value
        return Tensor.from_function(_no_values, dtype=form.dtype.name, shape=form.shape)
    array = jax.random.key_data(value) if is_key else value
    if not array.is_deleted() and [device.platform for device in array.devices()] == ["cpu"]:
        return Tensor.from_array(np.asarray(array))  # a view
    return Tensor.from_function(partial(_fetch, array), dtype=array.dtype.name, shape=array.shape)


def _fetch(array: Any) -> Any:
    if array.is_deleted():
        raise Error(
            "the array has been deleted, as a donated one is", remedy="Save the result of the step, not its input."
        )
    if not array.is_fully_addressable and not array.is_fully_replicated:
        raise Error(
            "the array is spread over several hosts", remedy="Gather it first, with multihost_utils.process_allgather."
        )
    return np.asarray(array.copy())  # an array keeps its copy on the host for as long as it lives


def _no_values() -> Any:
    raise Error("there is a shape and a dtype, but no values", remedy="Use concrete arrays.")


def _is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _key_impl(key: Any) -> Any:
    """Tracing turns a mere shape and dtype into a key that can be asked."""
    found = []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), key)
    return found[0]


def _stays_weak(like: Any, array: Any) -> bool:
    """A scalar that began as a Python number adapts to the other operand's dtype, and must go on doing so."""
    if not like.weak_type or array.ndim or array.dtype.name not in dtypes.STANDARD:
        return False
    return bool(jax.dtypes.canonicalize_dtype(type(array.item())) == array.dtype and array == array)


def _one_level(value: Any) -> tuple[dict[Any, Any], Any]:
    """A pytree's children by name, in JAX's order. Static fields, such as `apply_fn`, stay in the structure."""
    children, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda child: child is not value)
    return {_name(entry): child for (entry,), child in children}, structure


def _name(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), str(entry))
