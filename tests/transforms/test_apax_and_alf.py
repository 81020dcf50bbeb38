import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import floats
from trees import applied, exact, notes, refusal, result, trees


def training(params):
    """A whole checkpoint, whose optimizer mirrors the variables with masked leaves."""
    variables = {"params": params}
    moments = {"mu": variables, "nu": variables, "count": 3}
    return {"model": {"params": variables, "opt_state": [{"inner_state": [moments, None]}], "step": 3}, "epoch": 1}


@given(trees(st.sampled_from(["readout", "w", "b"])), st.sampled_from([training, lambda params: {"params": params}]))
def test_the_energy_transforms_undo_each_other_and_pass_their_own_output(params, wrap):
    plain, grad = wrap(params), wrap({"energy_model": params})
    for source in (plain, grad):
        assert exact(result(source, "energy-model")) == exact(plain)
        assert exact(result(source, "energy-grad-model")) == exact(grad)


def test_another_collection_beside_params_is_not_wrapped():
    state = {"params": {"params": {"w": 1}, "stats": {"mean": 2}}}
    assert result(state, "energy-grad-model") == {
        "params": {"params": {"energy_model": {"w": 1}}, "stats": {"mean": 2}}
    }


def test_what_lies_beside_the_energy_model_is_a_reported_loss():
    variables = {"params": {"energy_model": {"w": 1}, "head": {"w": 2}}}
    assert result(variables, "energy-model") == {"params": {"w": 1}}
    ((text, loss),) = notes(variables, "energy-model").items()
    assert "'params/head'" in text and loss


@pytest.mark.parametrize("spec", ["energy-model", "energy-grad-model"])
def test_a_tree_without_params_is_refused(spec):
    with refusal("no 'params'", "nest params"):
        applied({"readout": {"w": floats(1)}}, spec)


def test_alf_legacy_changes_what_alf_changes_and_moves_it_to_the_end():
    w, alpha, many = floats(2, 2), floats(1), floats(3)
    old = {"fc._linear.weight": w, "sac._log_alpha": alpha, "_log_alpha": alpha, "multi._log_alpha": many}
    new = {"_log_alpha": alpha, "multi._log_alpha": many, "fc._weight": w, "sac._log_alpha": alpha[0]}
    updated = result({"algorithm": old, "global_step": 3}, "alf-legacy")
    assert exact(updated) == exact({"algorithm": new, "global_step": 3})
    assert list(updated["algorithm"]) == list(new)
    assert exact(result(new, "alf-legacy")) == exact(new)


def test_alf_legacy_replaces_nothing():
    with refusal("'fc._linear.bias' would replace 'fc._bias'"):
        applied({"fc._linear.bias": floats(1), "fc._bias": floats(1)}, "alf-legacy")


def test_the_later_renames_touch_only_what_alf_renamed():
    w, b, parallel = floats(2, 3), floats(2), floats(4, 2, 3)
    old = {
        "net._fc_layers.0._linear.weight": w,
        "actor._projection_layer._linear.bias": b,
        "actor._means_projection_layer._linear.weight": w,
        "parallel._projection_layer._weight": parallel,
        "decoder._preprocess_fc_layers.0._weight": w,
    }
    new = {
        "net._nets.0._weight": w,
        "actor._projection_layer._module._bias": b,
        "actor._means_projection_layer._weight": w,
        "parallel._projection_layer._weight": parallel,
        "decoder._preprocess_fc_layers.0._weight": w,
    }
    for source in (old, new):
        assert exact(result({"algorithm": source}, "alf-legacy networks=true")) == exact({"algorithm": new})
    assert "networks=true" in " ".join(notes(old, "alf-legacy"))


def test_layers_whose_new_numbers_are_not_known_are_refused():
    old = {"net._img_encoding_net._conv_layers.0.weight": floats(1), "net._fc_layers.0._weight": floats(1)}
    with refusal("'net._fc_layers.0._weight'", "transform rename"):
        applied(old, "alf-legacy networks=true")
