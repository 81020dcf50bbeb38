"""One set of weights on its way out, beside what it was when it was read."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ckport import Tensor

from ...model_config import main_dtype
from .config import Tensors
from .names import Name


@dataclass(frozen=True)
class Weights:
    name: Name
    tensors: Tensors
    before: Tensors | None  # as they were read, if that was from a file of safetensors or torch
    attributes: Mapping[str, str] = field(default_factory=dict)  # of a pipeline's component

    @property
    def is_changed(self) -> bool:
        """Whether a transform has renamed, added, dropped or recomputed any of them."""
        before, uses = self.before or {}, Counter(self.tensors.values())

        def is_as_read(name: str, tensor: Tensor) -> bool:
            # The core has rebuilt the ties since, from copies or from a name that the file leaves out.
            return before.get(name) is tensor or (uses[tensor] > 1 and str(before.get(name, tensor)) == str(tensor))

        is_all_there = before.keys() <= self.tensors.keys()
        return not is_all_there or not all(is_as_read(name, tensor) for name, tensor in self.tensors.items())

    @property
    def is_cast(self) -> bool:
        return self.before is None or main_dtype(self.tensors) != main_dtype(self.before)

    @property
    def has_same_shapes(self) -> bool:
        """Under whatever names."""
        before = Counter(tensor.shape for tensor in (self.before or {}).values())
        return before == Counter(tensor.shape for tensor in self.tensors.values())
