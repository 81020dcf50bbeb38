"""What is said of a file that no format reads."""

from pathlib import Path

import pytest

import ckport
from support import filled, registry_with

pytestmark = pytest.mark.usefixtures("here")


def test_a_plugin_names_what_no_format_reads_and_hides_no_checkpoint():
    registry = registry_with(lambda each: each.add_diagnosis("any", lambda place: ckport.Error("it is a sonnet")))
    Path("poems").mkdir()
    Path("poems/18").write_text("Shall I")
    for place in ("poems", "poems/18"):
        with pytest.raises(ckport.Error, match="it is a sonnet"):
            ckport.open(place, registry=registry)
    filled("poems/model.npz")
    assert ckport.open("poems/model.npz", registry=registry).tensors
    with pytest.raises(ckport.Error, match=r"Name one of model\.npz"):
        ckport.open("poems", registry=registry)


def test_a_file_inside_a_checkpoint_points_to_it():
    filled("hf/", format="safetensors")
    Path("hf/config.json").write_text("{}")
    with pytest.raises(ckport.Error, match="Name the checkpoint that contains it, hf"):
        ckport.open("hf/config.json")


def test_the_formats_name_is_advised_only_where_it_tells_two_series_apart():
    for name in ("run/ckpt_1.pt", "run/ckpt_2.pth", "run/ckpt_3.npz"):
        filled(name)
    with pytest.raises(ckport.Error, match="by the format's name"):
        ckport.open("run")
    assert ckport.open("run", format="npz").metadata.step == 3
    with pytest.raises(ckport.Error, match="Name a step's own file"):
        ckport.open("run", format="torch")
