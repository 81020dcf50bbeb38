"""Sizes, factors and conditions. They are spelt as in Python, but only parsed by it."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckport import Error

#: Gives the value of a name, or None if it is not known.
Lookup = Callable[[str], Any]

_LONGEST = 400  # characters, which keeps the recursion shallow
_LARGEST = 2**63
_WORDS = {"true": True, "false": False, "null": None}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MEMBERSHIP = (ast.In, ast.NotIn)


@dataclass(frozen=True)
class Expression:
    """Arithmetic on an unknown name is unknown, and a comparison with one is false.

    >>> Expression.parse("head_dim or width / heads").value({"width": 24, "heads": 4}.get)
    6
    """

    text: str
    tree: ast.expr = field(compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Expression":
        text = text.strip()
        if len(text) > _LONGEST:
            raise Error(f"an expression has more than {_LONGEST} characters", remedy="Name its parts with `let`.")
        with warnings.catch_warnings(action="ignore"):
            try:
                tree = ast.parse(text, mode="eval").body
            except (SyntaxError, ValueError):
                raise Error(f"'{text}' is not an expression", remedy="Write one such as `width / heads`.") from None
        list(_names(tree))  # refuses what `value` does not know
        return cls(text, tree)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(_names(self.tree)))

    def value(self, lookup: Lookup) -> Any:
        try:
            return _value(self.tree, lookup)
        except Error as error:
            raise Error(f"'{self.text}' has no value: {error.cause}.") from None

    def __str__(self) -> str:
        return self.text


def _names(node: ast.expr) -> Iterator[str]:
    children: list[ast.expr]
    match node:
        case ast.Constant(int() | float() | str()):
            children = []
        case ast.Name(word) if word.lower() in _WORDS:
            children = []
        case ast.Name() | ast.Attribute(ast.Name() | ast.Attribute()):
            yield ast.unparse(node)
            children = []
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            children = [left, right]
        case ast.Compare(left, [op], [right]) if type(op) in (*_COMPARISONS, *_MEMBERSHIP):
            children = [left, right]
        case ast.UnaryOp(ast.Not() | ast.USub(), operand) | ast.Call(ast.Name("bfloat16"), [operand], []):
            children = [operand]
        case ast.BoolOp(_, items) | ast.List(items) | ast.Tuple(items):
            children = items
        case _:
            remedy = "It may have numbers, quoted text, names, arithmetic, comparisons, and, or, not and bfloat16()."
            raise Error(f"an expression cannot have '{ast.unparse(node)}'", remedy=remedy)
    for child in children:
        yield from _names(child)


def _value(node: ast.expr, lookup: Lookup) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(word) if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        case ast.BinOp(left, op, right):
            return _calculated(_ARITHMETIC[type(op)], _value(left, lookup), _value(right, lookup))
        case ast.Compare(left, [op], [right]):
            return _compared(op, _value(left, lookup), _value(right, lookup))
        case ast.UnaryOp(ast.Not(), operand):
            return not _value(operand, lookup)
        case ast.UnaryOp(_, operand):
            return _calculated(operator.neg, _value(operand, lookup))
        case ast.Call(_, [operand]):
            return _calculated(_rounded_to_bfloat16, _value(operand, lookup))
        case ast.BoolOp(op, items):
            for item in items:
                result = _value(item, lookup)
                if bool(result) == isinstance(op, ast.Or):
                    break
            return result
        case ast.List(items) | ast.Tuple(items):
            return [_value(item, lookup) for item in items]
    return lookup(ast.unparse(node))


def _compared(op: ast.cmpop, left: Any, right: Any) -> bool:
    if left is None or right is None:
        return isinstance(op, ast.NotEq | ast.NotIn)
    try:
        holds = left in right if isinstance(op, _MEMBERSHIP) else _COMPARISONS[type(op)](left, right)
    except TypeError:
        raise Error(f"{str(left)[:40]!r} cannot be compared with {str(right)[:40]!r}") from None
    return not holds if isinstance(op, ast.NotIn) else holds


def _calculated(function: Callable[..., Any], *operands: Any) -> int | float | None:
    if any(each is None or isinstance(each, list) for each in operands):  # a config may give a size for each axis
        return None
    for operand in operands:
        if not isinstance(operand, int | float):
            raise Error(f"{str(operand)[:40]!r} is not a number")
    try:
        result = function(*operands)
    except (ArithmeticError, ValueError):
        raise Error("it divides by zero, or is out of range") from None
    if not abs(result) < _LARGEST:
        raise Error("it is out of range")
    return int(result) if result == int(result) else float(result)


def _rounded_to_bfloat16(number: float) -> float:
    import ml_dtypes

    return float(ml_dtypes.bfloat16(number))
