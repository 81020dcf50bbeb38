"""Axes as einops writes them, with `+` for parts that lie one after another.

    (groups (queries + kv) head_dim)

An axis is a product of factors, the slowest first. A factor is a sum of terms, and a term a product of names.
"""

import re
from collections.abc import Iterable, Iterator

from ckport import Error

Term = tuple[str, ...]  # a number stands for an axis of that size; the empty term is 1
Factor = tuple[Term, ...]
Axis = tuple[Factor, ...]

#: Any number of axes, and, in the axes of an `in` line, one axis of the rule.
REST: Axis = ((("...",),),)
ONE: Axis = ((("_",),),)

_TOKEN = re.compile(r"\.\.\.|\w+|[^\s,]")
_NAME = re.compile(r"[A-Za-z]\w*|[1-9]\d{0,17}", re.ASCII)
_DEEPEST = 8


def parse_axes(text: str) -> tuple[Axis, ...]:
    """What stands between square brackets.

    >>> [show(axis) for axis in parse_axes("1 (heads (2 half)), (q + k v)")]
    ['1', '(heads 2 half)', '(q + k v)']
    """
    tokens, axes = iter(_TOKEN.findall(text)), []
    for token in tokens:
        if token == "+":
            raise Error("a sum of parts needs parentheses", remedy="Write it as in [(q + k + v) width].")
        axes.append({"...": REST, "_": ONE}.get(token) or _item(token, tokens, 0))
    if axes.count(REST) > 1:
        raise Error("`...` may stand only once among the axes.")
    return tuple(axes)


def parse_index(text: str) -> Axis:
    """What stands between braces in a name. A number that is added is an offset, wherever it is written."""
    tokens = iter([*_TOKEN.findall(text), ")"])
    axis = _group(tokens, 0)
    if next(tokens, None) is not None:
        raise Error(f"{{{text}}} closes a parenthesis that it did not open.")
    return tuple(tuple(sorted(factor, key=lambda term: not is_number(term))) for factor in axis)


def _item(token: str, tokens: Iterator[str], depth: int) -> Axis:
    if token == "(" and depth < _DEEPEST:
        return _group(tokens, depth + 1)
    if not _NAME.fullmatch(token):
        raise Error(f"'{token}' is not an axis", remedy="Write a name, a number, (a b) or (a + b).")
    return () if token == "1" else (((token,),),)


def _group(tokens: Iterator[str], depth: int) -> Axis:
    """Up to the closing parenthesis."""
    terms: list[list[Axis]] = [[]]
    while (token := next(tokens, None)) != ")":
        if token is None:
            raise Error("a parenthesis is not closed.")
        if token == "+":
            terms.append([])
        else:
            terms[-1].append(_item(token, tokens, depth))
    if not all(terms):
        raise Error("an axis is missing in a group.")
    products = [tuple(factor for item in items for factor in item) for items in terms]
    if len(products) == 1:
        return products[0]
    if any(is_sum(factor) for product in products for factor in product):
        raise Error("a part of a sum cannot have a sum of its own", remedy="Write all the parts in one sum.")
    return (tuple(tuple(names_in([product])) for product in products),)


def is_sum(factor: Factor) -> bool:
    return len(factor) > 1


def is_number(term: Term) -> bool:
    return all(name.isdecimal() for name in term)


def factors_in(axes: Iterable[Axis]) -> list[Factor]:
    return [factor for axis in axes for factor in axis]


def names_in(axes: Iterable[Axis]) -> list[str]:
    return [name for factor in factors_in(axes) for term in factor for name in term]


def show(axis: Axis) -> str:
    def show_factor(factor: Factor) -> str:
        text = " + ".join(" ".join(term) or "1" for term in factor)
        return f"({text})" if is_sum(factor) else text

    text = " ".join(map(show_factor, axis))
    return f"({text})" if len(axis) > 1 else text or "1"
