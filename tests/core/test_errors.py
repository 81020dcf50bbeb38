"""An error has fields, and speaks as its user would."""

import copy
import pickle
import re

import pytest

import ckport
from ckport import Damaged, Error
from support import filled


def failure(function, *arguments, **keywords):
    with pytest.raises(Error) as caught:
        function(*arguments, **keywords)
    return caught.value


@pytest.fixture(autouse=True)
def files(here):
    filled("a.npz")
    filled("b.npz")
    ckport.save({"step": 1}, "values.pkl")


def test_an_error_has_a_place_a_cause_and_a_remedy():
    error = failure(ckport.convert, "a.npz", "b.npz")
    assert (error.place, error.remedy) == ("b.npz", "Pass overwrite=True to replace it.")
    assert error.cause == "b.npz already exists"
    assert error.message == f"cannot write b.npz: {error.cause}. {error.remedy}"


def test_damage_gets_the_usual_remedy_and_names_the_innermost_file():
    filled("run", format="safetensors step=1")
    with open(file := "run/checkpoint_1.safetensors", "r+b") as opened:
        opened.truncate(200)
    error = failure(ckport.open, "run")
    assert (type(error), error.place, error.remedy) == (Damaged, file, Damaged.default_remedy)
    assert error.message.count("cannot read") == 1 and file not in error.cause


def test_each_layer_adds_what_it_knows():
    error = Error("it is odd.", ["one", "two"], remedy="Make it even.").within("at 'w'").at("in.pt", "read")
    assert str(error.at("out.pt", "write")) == (
        "cannot write out.pt: cannot read in.pt: at 'w', it is odd. Make it even.\n  one\n  two"
    )
    assert (error.place, error.cause) == ("in.pt", "it is odd.")


def test_no_field_shows_credentials():
    url = "https://me:secret@host/a.npz?token=secret"
    error = Error(f"{url} is gone", [f"tried {url}"], remedy=f"Look at {url}").at(url, "read")
    assert "secret" not in f"{error} {error!r} {error.place} {error.cause} {error.remedy}"


@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_a_copy_has_the_same_fields_and_its_own_context(duplicate):
    error = failure(ckport.open, "a.npz", transforms=[lambda ckpt: 1 / 0])
    twin, message = duplicate(error), error.message
    assert (type(twin), twin.place, twin.cause, twin.message) == (type(error), "a.npz", error.cause, message)
    twin.within("later")
    assert error.message == message


@pytest.mark.parametrize(
    ("src", "dst", "keywords", "flags", "as_argument", "as_flag"),
    [
        ("a.npz", "b.npz", {}, [], "overwrite=True", "--force"),
        ("a.npz", "c.unknown", {}, [], "dst_format", "--to"),
        ("a.npz", "c.pt", {"step": 5}, ["--step", "5"], "Leave out step", "Leave out --step"),
        ("a.npz", "c.pt", {"src_format": "npy"}, ["--from", "npy"], "Leave out src_format", "Leave out --from"),
        (
            "values.pkl",
            "c.npz",
            {"strict": True, "dst_format": "npz record=false"},
            ["--strict", "--to", "npz record=false"],
            "strict=True",
            "--strict",
        ),
    ],
)
def test_the_library_speaks_of_arguments_and_the_command_line_of_flags(
    cli, src, dst, keywords, flags, as_argument, as_flag
):
    message = failure(ckport.convert, src, dst, **keywords).message
    assert as_argument in message and not re.search(r"\s-", message)
    status, _, err = cli("convert", src, dst, *flags)
    assert status == 2 and as_flag in err and as_argument not in err


def test_a_function_of_one_checkpoint_calls_its_format_just_that():
    assert failure(ckport.load, "a.npz", format="npy").remedy == "Leave out format."


def test_a_plugin_can_speak_so_too(cli):
    hook = "def ckport_register(registry): registry.add_transform('refuse', refuse)"
    factory = "def refuse(): raise ckport.Error('no', remedy=f\"Pass {ckport.argument('src_format', 'npz a=b')}.\")"
    with open("refusing.py", "w") as file:
        file.write(f"import ckport\n{factory}\n@ckport.hookimpl\n{hook}")
    error = failure(ckport.convert, "a.npz", "c.pt", transforms=["refuse"], registry=ckport.Registry(["refusing.py"]))
    assert error.remedy == "Pass src_format='npz a=b'."
    assert "Pass --from 'npz a=b'." in cli("inspect", "a.npz", "-t", "refuse", "--plugin", "refusing.py").err
