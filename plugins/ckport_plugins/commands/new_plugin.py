"""ckport new-plugin"""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckport import Command, Error

from ..messages import failing_at

_PACKAGE = Path(__file__).resolve().parent.parent
#: In a wheel, and in a checkout.
_TEMPLATES = (_PACKAGE / "_template", _PACKAGE.parent.parent / "plugin_template")
_KEPT = (".py", ".typed", ".toml", ".md", ".yml")


class NewPlugin(Command):
    def configure(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "name", metavar="NAME", help="the new format's name; the package is written to ckport-NAME/"
        )

    def run(self, arguments: Namespace) -> int:
        name = arguments.name.removeprefix("ckport-")
        target = Path(f"ckport-{name}")
        with failing_at(target, "write"):
            if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
                raise Error("a name has lower-case letters, digits and hyphens, and starts with a letter.")
            if name in self.registry.formats:
                raise Error(f"there is a format {self.registry.formats[name]} already", remedy="Choose another name.")
            target.mkdir()
            _copy(next(filter(Path.is_dir, _TEMPLATES)), target, name)
        self.show([f"Wrote {target}/. Next:", f"  pip install -e './{target}[test]' && pytest {target}"])
        return 0


def _copy(template: Path, target: Path, name: str) -> None:
    old = next((template / "src").glob("ckport_*/")).name.removeprefix("ckport_")

    def rename(text: str) -> str:
        return re.sub(rf"(?<=_){old}|{old}(?=_)", name.replace("-", "_"), text).replace(old, name)

    for file in sorted(template.rglob("*")):
        relative = file.relative_to(template)
        is_hidden = any(part.startswith(".") and part != ".github" for part in relative.parts)
        if file.suffix in _KEPT and not is_hidden:
            copy = target / rename(relative.as_posix())
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(rename(file.read_text("utf-8")), "utf-8")
