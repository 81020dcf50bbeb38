"""ckport map"""

import json
from argparse import ArgumentParser, Namespace

import ckport
from ckport import Checkpoint, Command, Error

from .draft import draft


class DraftMap(Command):
    def configure(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("src", metavar="SRC", help="the checkpoint, or a run directory, by path or URL")
        add("template", metavar="TEMPLATE", help="a checkpoint of the model that is to load it, trained or not")
        add("-t", "--transform", action="append", default=[], metavar="SPEC", help="apply this to SRC first")
        add("--from", dest="src_format", metavar="SPEC", help="SRC's format and options; by default, detected")
        add("--step", metavar="N|latest|best", help="the step of a run directory; by default, the latest")
        add("--no-values", action="store_true", help="go by names and shapes alone, and read no tensor")

    def run(self, arguments: Namespace) -> int:
        options = {"transforms": arguments.transform, "format": arguments.src_format, "step": arguments.step}
        with (
            ckport.open(arguments.src, registry=self.registry, **options) as source,
            ckport.open(arguments.template, registry=self.registry) as template,
        ):
            for place, ckpt in ((arguments.src, source), (arguments.template, template)):
                if not ckpt.tensors:
                    raise Error("it has no tensors", remedy="Name a model's checkpoint.").at(place, "map")
            head_dim = _head_dim(source) or _head_dim(template)
            result = draft(source, template, by_values=not arguments.no_values, head_dim=head_dim)
        self.show(result.lines)
        self.tell(result.summary)
        return 0


def _head_dim(ckpt: Checkpoint) -> int | None:
    """From the config beside it, if that says. It only makes the alternatives to a choice more exact."""
    companions, source = ckpt.metadata.companions, ckpt.metadata.source
    if source is None:
        return None
    try:
        file = companions.get("config.json") or (source if source.is_dir() else source.parent) / "config.json"
        config = json.loads(file.read())
        return max(int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]), 0)
    except (Error, AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
        return None
