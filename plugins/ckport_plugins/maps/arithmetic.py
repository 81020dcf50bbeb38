"""`times`, `plus` and `as`: the only steps of a map that may not be undone exactly, so each counts where it is not.

The left side of a map is the model's home. On the way to the right, a tensor is widened to float32 unless the step is
exact as it is. On the way back it takes the dtype of the model's other tensors again.
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from typing import Any

from ckport import Error, Tensor, dtypes, note

from ..model_config import MODEL_DTYPES, main_dtype
from .fitting import Fit
from .language.statements import Rule

Step = tuple[str, float]  # "times" or "plus", and the number

_counting = threading.Lock()


class Arithmetic:
    """That of one conversion."""

    def __init__(self, fit: Fit) -> None:
        self._values = fit.values
        self._calculations: dict[tuple[object, str], _Calculation] = {}
        usual = main_dtype(fit.tensors)
        stated = self._values.lookup("dtype") or self._values.lookup("torch_dtype") or usual
        self._narrow_dtype = usual if usual == stated and usual in ("bfloat16", "float16") else None

    def applied(self, rule: Rule, tensor: Tensor) -> Tensor:
        steps = self._steps(rule)
        if not steps and rule.dtype is None:
            return tensor
        if tensor.dtype not in MODEL_DTYPES:
            raise Error(f"in {rule.line}, there is no arithmetic on {tensor}", remedy="Dequantize or cast it first.")
        dtype = self._result_dtype(rule, steps, tensor.dtype)
        if not steps and dtype == tensor.dtype:
            return tensor
        calculation = _Calculation(steps, rule.is_reversed, dtype, str(rule.line))
        calculation = self._calculations.setdefault((rule.line, dtype), calculation)
        return Tensor.from_function(calculation, tensor, dtype=dtype, elementwise=True)

    def _steps(self, rule: Rule) -> tuple[Step, ...]:
        steps = []
        for each in rule.operations:
            number = self._values.evaluate(each.operand, rule.line)
            if number is None:
                lacking = [key for name in each.operand.names for key in self._values.missing_keys(name) or [name]]
                remedy = f"Add config=PATH for a config with {lacking[0]}." if lacking else None
                raise Error(f"in {rule.line}, '{each.operand}' is not known", remedy=remedy)
            if (
                not isinstance(number, int | float)
                or not math.isfinite(number)
                or (each.keyword, number) == ("times", 0)
            ):
                raise Error(f"in {rule.line}, `{each.keyword} {str(number)[:40]}` cannot be undone.")
            if (each.keyword, number) not in (("times", 1), ("plus", 0)):
                steps.append((each.keyword, float(number)))
        return tuple(steps)

    def _result_dtype(self, rule: Rule, steps: tuple[Step, ...], dtype: str) -> str:
        if rule.is_reversed:
            return self._narrow_dtype if self._narrow_dtype and dtype == (rule.dtype or "float32") else dtype
        if rule.dtype is not None:
            return rule.dtype
        # float16 has too few exponents to be scaled safely.
        only_shifts = all(keyword == "times" and abs(math.frexp(number)[0]) == 0.5 for keyword, number in steps)
        return dtype if dtypes.itemsize(dtype) >= 4 or (only_shifts and dtype == "bfloat16") else "float32"


@dataclass(eq=False)
class _Calculation:
    """One rule's steps, as a function of blocks that tries the way back on each."""

    steps: tuple[Step, ...]
    is_reversed: bool
    dtype: str
    rule: str
    seen: int = 0
    inexact: int = 0

    def __call__(self, block: Any) -> Any:
        import numpy as np

        with np.errstate(all="ignore"):
            result = self._calculated(block, self.dtype, backwards=self.is_reversed)
            again = self._calculated(result, block.dtype.name, backwards=not self.is_reversed)
        bits = f"u{block.itemsize}"
        self._count(block.size, int(np.count_nonzero(again.view(bits) != block.view(bits))))
        return result

    def _calculated(self, block: Any, dtype: str, *, backwards: bool) -> Any:
        import numpy as np

        wide = np.float64 if "float64" in (dtype, block.dtype.name) else np.float32
        result = block.astype(wide, copy=False)
        for keyword, number in reversed(self.steps) if backwards else self.steps:
            if keyword == "times":
                result = result / wide(number) if backwards else result * wide(number)
            else:
                result = result - wide(number) if backwards else result + wide(number)
        return result.astype(dtypes.to_numpy(dtype), copy=False)

    def _count(self, seen: int, inexact: int) -> None:
        with _counting:
            self.seen, self.inexact = self.seen + seen, self.inexact + inexact
            if self.inexact:
                text = f"Rounding to {self.dtype} cannot be undone for {self.inexact:,} of {self.seen:,} elements"
                note(f"{text}, in {self.rule}.", loss=True, topic=self)
