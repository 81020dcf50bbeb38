"""Names for the axes of rules, and the sizes that a map must state because no shape tells them."""

from collections import Counter
from collections.abc import Iterable
from string import ascii_lowercase

from ...matching import Factor, Names, Rule

_PARTS = ("query", "key", "value", "gate", "up")


class AxisNames:
    """A name that says what an axis is has one size in the whole map. The others, such as `rows`, are a rule's own."""

    def __init__(self, rules: Iterable[Rule], names: Names) -> None:
        sizes = Counter(factor.size for rule in rules for factor in rule.features)
        self._width = max(sizes, key=sizes.__getitem__, default=None)
        self._words = names
        self._given: dict[tuple[str, int, int], str] = {}
        self._stated: dict[str, str] = {}

    def of(self, rule: Rule, *, is_one_of_equals: bool = False) -> dict[Factor, str]:
        """A name for each factor. A rule that stands for all the equal parts of a tensor has no part's name."""
        words = frozenset().union(*(self._words[view.series].words for view in rule.views))
        merged = {f for view in rule.views for a in view.axes if a.factors[1:] or a.outer for f in a.factors}
        roles = self._indices(rule, words)
        if (
            rule.heads[1:]
            and (len(rule.heads) == 2 or rule.heads[1].role)
            and words & {"attention", "query", "key", "value"}
        ):
            is_shared = "query" not in words and words & {"key", "value"}
            roles |= zip(rule.heads, ("kv_heads" if is_shared else "heads", "head_dim"), strict=False)
        for axis in (axis for view in rule.views for axis in view.axes if axis.is_stretch and not is_one_of_equals):
            if len(axis.factors) == 1:
                roles[axis.factors[0]] = self._part(rule, words)
        roles |= {factor: factor.role for view in rule.views for factor in view.factors if factor.role}
        plain = [factor for factor in rule.source.factors if factor not in roles]
        named = dict(zip(plain, _locals(len(plain)), strict=True))
        guesses = {factor: self._role(factor, words) for factor in plain}
        for factor, guess in guesses.items():
            if guess and [*guesses.values()].count(guess) == 1:
                roles[factor] = guess
            elif factor in merged:
                roles[factor] = "factor"
        seen = Counter[tuple[str, int]]()
        for factor, role in roles.items():
            named[factor] = role if role.isdecimal() else self._name(role, factor.size, seen[role, factor.size])
            seen[role, factor.size] += 1
        return named

    def state(self, name: str, size: int, keyword: str = "size") -> str:
        if not name.isdecimal():
            self._stated[name] = f"{keyword} {name} = {size}"
        return name

    def padding(self, size: int) -> str:
        return self.state(self._name("padding", size), size, "pad")

    @property
    def statements(self) -> list[str]:
        return list(self._stated.values())

    def _name(self, role: str, size: int, repeat: int = 0) -> str:
        if (role, size, repeat) not in self._given:
            count = sum(other == role for other, _, _ in self._given)
            self._given[role, size, repeat] = f"{role}_{count + 1}" if count else role
        return self._given[role, size, repeat]

    def _indices(self, rule: Rule, words: frozenset[str]) -> dict[Factor, str]:
        layers = [factor for factor in rule.indices if not factor.role]
        return {factor: "expert" if at and "expert" in words else "layer" for at, factor in enumerate(layers)}

    def _part(self, rule: Rule, words: frozenset[str]) -> str:
        part = next(view for view in rule.views if rule.stretch not in view.axes)
        fallback = "vocab" if words & {"embedding", "head"} else f"part_at_{rule.stretch.before}"
        return next((word for word in _PARTS if word in self._words[part.series].words), fallback)

    def _role(self, factor: Factor, words: frozenset[str]) -> str | None:
        if factor.size == self._width:
            return "width"
        if "position" in words:
            return "positions"
        if words & {"token", "head"}:
            return "vocab"
        return "hidden" if words & {"gate", "up"} or {"mlp", "out"} <= words else None


def _locals(count: int) -> list[str]:
    usual = {1: ["features"], 2: ["rows", "columns"]}
    return usual.get(count) or [ascii_lowercase[at] if at < 26 else f"axis_{at}" for at in range(count)]
