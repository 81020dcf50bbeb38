"""The pickled types that are known to be plain data. Any other class opens as its fields and is never written."""

import ckport

_BUILT = {
    "pickle.objects:build_bytes": "_codecs.encode builtins.bytes builtins.bytearray",
    "pickle.objects:build_set": "builtins.set builtins.frozenset",
    "pickle.objects:build_complex": "builtins.complex",
    "pickle.numpy:build_array": "numpy.core.multiarray._reconstruct numpy.ndarray numpy.ma.core._mareconstruct",
    "pickle.numpy:build_from_buffer": "numpy.core.numeric._frombuffer",
    "pickle.numpy:build_scalar": "numpy.core.multiarray.scalar",
    "pickle.numpy:build_dtype": "numpy.dtype",
    "pickle.numpy:build_wrapped_array": "dill._dill._create_array",
    "pickle.numpy:build_jax": "jax.* jaxlib.*",
    "torch.tensors:build_tensor": "torch._utils._rebuild_tensor torch._utils._rebuild_tensor_v2 "
    "torch._utils._rebuild_tensor_v3",
    "torch.tensors:build_parameter": "torch._utils._rebuild_parameter torch._utils._rebuild_parameter_with_state "
    "torch.nn.parameter.Parameter torch.autograd.variable.Variable",
    "torch.tensors:build_early_tensor": " ".join(
        f"{module}.{element}Tensor"
        for module in ("torch", "torch.cuda")
        for element in ("Double", "Float", "Half", "Long", "Int", "Short", "Char", "Byte")
    ),
    "torch.tensors:build_subclass": "torch._tensor._rebuild_from_type_v2 torch._tensor._rebuild_from_type "
    "torch.tensor._rebuild_from_type",
    "torch.tensors:build_quantized": "torch._utils._rebuild_qtensor",
    "torch.tensors:build_sparse": "torch._utils._rebuild_sparse_tensor torch._utils._rebuild_sparse_csr_tensor",
    "torch.tensors:build_device_tensor": "torch._utils._rebuild_xla_tensor "
    "torch._utils._rebuild_device_tensor_from_numpy torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.tensors:build_meta": "torch._utils._rebuild_meta_tensor_no_storage "
    "torch._export.serde.serialize._reconstruct_fake_tensor",
    "torch.tensors:build_size": "torch.Size",
    "torch.stream:embedded": "torch.storage._load_from_bytes",
    "pickle.objects:build_first": "torch.jit._pickle.*",
    "torch.modules:build_module": "*",
}
#: A plugin may have offered these before ckport did.
_BUILT_YIELDING = {
    "pickle.numpy:build_variable": "tensorflow.python.ops.resource_variable_ops.ResourceVariable",
    "joblib_npy:build_side_file": "joblib.numpy_pickle.NDArrayWrapper joblib.numpy_pickle_compat.NDArrayWrapper "
    "sklearn.externals.joblib.numpy_pickle.NDArrayWrapper",
}
_MAPPINGS = (
    "collections.OrderedDict collections.defaultdict collections.Counter flax.core.frozen_dict.FrozenDict "
    "haiku._src.data_structures.FlatMap"
)
_OBJECTS = (
    "trax.history.History trax.supervised.history.History trax.shapes.ShapeDtype "
    "tensor2tensor.envs.trajectory.Trajectory "
    "dopamine.replay_memory.sum_tree.SumTree dopamine.tf.replay_memory.sum_tree.SumTree"
)
# A namedtuple's fields, by the modules that have held it.
_NAMEDTUPLES = {
    "tensor2tensor.envs.time_step": {"TimeStep": "observation done raw_reward processed_reward action info"},
    "jax.experimental.optimizers jax.example_libraries.optimizers": {
        "OptimizerState": "packed_state tree_def subtree_defs"
    },
    "optax._src.base optax._src.transform": {"EmptyState": ""},
    "optax._src.factorized": {"FactoredState": "count v_row v_col v"},
    "optax._src.lookahead": {"LookaheadState": "fast_state steps_since_sync", "LookaheadParams": "fast slow"},
    "optax._src.transform": {
        "ApplyEvery": "count grad_acc",
        "ScaleByAdaDeltaState": "e_g e_x",
        "ScaleByAdamState": "count mu nu",
        "ScaleByAdanState": "m v n g t",
        "ScaleByAmsgradState": "count mu nu nu_max",
        "ScaleByBeliefState": "count mu nu",
        "ScaleByLionState": "count mu",
        "ScaleByNovogradState": "count mu nu",
        "ScaleByRStdDevState": "mu nu",
        "ScaleByRStdDevWithCountState": "count mu nu",
        "ScaleByRmsState": "nu",
        "ScaleByRmsWithCountState": "count nu",
        "ScaleByRpropState": "step_sizes prev_updates",
        "ScaleByRssState": "sum_of_squares",
        "ScaleBySM3State": "mu nu",
        "ScaleByScheduleState": "count",
        "ScaleState": "",
    },
    "optax._src.transform optax.transforms._accumulation": {"TraceState": "trace", "EmaState": "count ema"},
    "optax._src.transform optax.transforms._adding": {"AddNoiseState": "count rng_key", "WeightDecaySchedule": "count"},
    "optax._src.wrappers optax.transforms._accumulation": {
        "MultiStepsState": "mini_step gradient_step inner_opt_state acc_grads skip_state"
    },
    "optax._src.wrappers optax.transforms._masking": {"MaskedState": "inner_state", "MaskedNode": ""},
    "optax._src.wrappers optax.transforms._conditionality": {
        "ApplyIfFiniteState": "notfinite_count last_finite total_notfinite inner_state"
    },
    "optax._src.combine optax.transforms._combining": {
        "MultiTransformState": "inner_states",
        "PartitionState": "inner_states",
    },
    "optax._src.constrain optax.transforms._constraining": {"ZeroNansState": "found_nan"},
    "optax._src.schedule optax.schedules._inject": {
        "InjectHyperparamsState": "count hyperparams inner_state",
        "InjectStatefulHyperparamsState": "count hyperparams hyperparams_states inner_state",
        "WrappedScheduleState": "count",
    },
}


def register(registry: ckport.Registry) -> None:
    def add_built(builders: dict[str, str]) -> None:
        for builder, names in builders.items():
            for name in names.split():
                registry.add_pickle_type(name, build=f"{__package__}.{builder}")

    add_built(_BUILT)
    with registry.yielding():
        add_built(_BUILT_YIELDING)
    for name in _MAPPINGS.split():
        registry.add_pickle_type(name, container="dict")
    for name in _OBJECTS.split():
        registry.add_pickle_type(name, container="object")
    for modules, classes in _NAMEDTUPLES.items():
        for module in modules.split():
            for name, fields in classes.items():
                registry.add_pickle_type(f"{module}.{name}", fields=fields.split())
