"""Registration says by name what is wrong with a format."""

import sys

import pytest

import ckport
from support import filled

READ = "def read(self, source): return ckport.Checkpoint({})"


@pytest.fixture(params=["class", "name"])
def lab(request, tmp_path, monkeypatch):
    """Writes a plugin whose format has these members, and is registered as a class or as "module:Class"."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(*members, base="ckport.Format", facts=""):
        (tmp_path / "lab_format.py").write_text("\n    ".join([f"import ckport\nclass Lab({base}):", *members]))
        target = "__import__('lab_format').Lab" if request.param == "class" else "'lab_format:Lab'"
        hook = f"def ckport_register(registry): registry.add_format('lab', {target}, {facts})"
        (tmp_path / "lab.py").write_text(f"import ckport\n@ckport.hookimpl\n{hook}")
        return tmp_path / "lab.py"

    yield write
    for name in ("lab", "lab_format"):
        sys.modules.pop(name, None)


def row(cli, plugin):
    return next(line for line in cli("plugins", "--plugin", plugin).out.splitlines() if line.startswith("  lab "))


@pytest.mark.parametrize("base", ["ckport.Format", ""])
@pytest.mark.parametrize(
    ("members", "facts", "fault"),
    [
        (
            [READ, "def snif(self, source): return True"],
            "",
            "method snif, which ckport never calls. Did you mean sniff?",
        ),
        ([READ, "def readBack(self, ckpt, target): pass"], "", "Did you mean read_back?"),
        ([READ, "def step(self, directory): pass"], "", "Did you mean steps?"),
        ([READ, "hold = ckport.Holds(record=True)"], "", "attribute hold, which ckport never reads"),
        (["def load(self, source): pass"], "", "has no method read."),
        ([READ], "refines='pickel'", "refines 'pickel', but there is no such format. Did you mean 'pickle'?"),
    ],
)
def test_a_fault_is_a_problem_and_the_format_is_not_listed_as_ready(lab, cli, base, members, facts, fault):
    plugin = lab(*members, base=base, facts=facts)
    listed = row(cli, plugin)
    assert "faulty" in listed and fault in listed and " ready" not in listed
    del sys.modules["lab_format"]
    (problem,) = ckport.Registry([plugin]).problems
    assert problem.startswith(f"the format 'lab' of the plugin {plugin}") and fault in problem


def test_using_a_format_that_lacks_read_is_an_error(lab, tmp_path):
    filled(tmp_path / "a.npz")
    with pytest.raises(ckport.Error, match=r"'lab' of the plugin .* does not load .*abstract method .?read"):
        ckport.open(tmp_path / "a.npz", format="lab", registry=ckport.Registry([lab("def raed(self, source): pass")]))


def test_helpers_are_no_faults_whatever_their_names(lab, cli):
    read = "def read(self, source): return [self.read_block(each) for each in self.file(source)]"
    helpers = ["def read_block(self, it): pass", "def file(self, it): return self.step()", "def step(self): pass"]
    plugin = lab(read, *helpers, "def describe(self): pass", "def _snif(self): pass")
    assert ckport.Registry([plugin]).problems == [] and " ready" in row(cli, plugin)


def test_a_command_that_tries_the_format_warns_once_and_goes_on(lab, cli, tmp_path):
    filled(tmp_path / "a.npz")
    status, _, err = cli("inspect", tmp_path / "a.npz", "--plugin", lab(READ, "def snif(self, source): return True"))
    assert status == 0 and err.count("Did you mean sniff?") == 1


def test_a_format_that_a_command_does_not_need_is_not_imported_to_be_checked(cli, tmp_path):
    hook = "def ckport_register(registry): registry.add_format('lab', 'absent:Lab', magic=b'LAB')"
    (plugin := tmp_path / "lazy_lab.py").write_text(f"import ckport\n@ckport.hookimpl\n{hook}")
    filled(tmp_path / "a.npz")
    assert cli("inspect", tmp_path / "a.npz", "--plugin", plugin).err == ""
    assert "does not load" in ckport.Registry([plugin]).problems[0]


def test_the_built_in_formats_have_none():
    registry = ckport.Registry()
    assert [fault for entry in registry.formats.values() for fault in registry.faults(entry, load=True)] == []
