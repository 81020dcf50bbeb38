"""What the names in a map stand for: what the user has set, the config, and what the shapes have shown."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckport import Error

from .language import Map
from .language.axes import factors_in, is_number, names_in
from .language.expressions import Expression
from .language.statements import Definition, Line, Rule, Statement


class ImpossibleSize(Exception):
    """It rules out one map, where another may fit."""


class Values:
    """A size that the map defines, or that is part of a sum, is the same in every rule. Others are a rule's own."""

    def __init__(self, whole: Map, given: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self._given, self._config = given, config
        self._known: dict[str, Any] = dict(given)
        self._learned: dict[str, tuple[int, str]] = {}  # each with the tensor that showed it
        self._definitions: list[Definition] = []
        statements = []
        for statement in whole.statements:
            if not self._holds(statement):
                continue
            if isinstance(statement, Definition):
                self._definitions.append(statement)
                self._define(statement)
            elif isinstance(statement, Rule) and self._is_in_doubt(statement):
                statement = replace(statement, is_optional=True)
            statements.append(statement)
        #: The map without the statements whose conditions fail.
        self.map = Map(whole.file, tuple(statements))
        self.padding = {each.name for each in self._definitions if each.keyword == "pad"}
        self._sizes = {each.name: each for each in self._definitions if each.keyword != "let"}
        views = [view for rule in self.map.all(Rule) for view in (rule.left, rule.right)]
        factors = factors_in(axis for view in views for axis in (*view.named_axes, *view.index_axes))
        sums = [factor for factor in factors if len([term for term in factor if not is_number(term)]) > 1]
        self.shared = {*self._sizes, *names_in([tuple(sums)])}
        # A source has as much padding as it has, whatever a result would be given.
        self._measured = self.padding & {name for rule in self.map.all(Rule) for name in rule.left.mentioned}
        self._define_all()

    def lookup(self, name: str) -> Any:
        if (value := self._known.get(name)) is not None:
            return value
        if name in self._config:
            return self._config[name]
        found: Any = self._config
        for key in name.split("."):
            found = found.get(key) if isinstance(found, Mapping) else None
        return found

    def evaluate(self, expression: Expression, line: Line) -> Any:
        try:
            return expression.value(self.lookup)
        except Error as error:
            error.within(f"in {line}")
            raise

    def size(self, name: str) -> int | None:
        """That of a shared axis, if it is known yet."""
        value = self._known.get(name) if name in self.shared else None
        if value is not None and (type(value) is not int or value < 0):
            raise ImpossibleSize(f"the size '{name}' is {str(value)[:40]} ({self.origin(name)}), not a whole number")
        return value

    def learn(self, name: str, size: int, tensor: str) -> None:
        self._learned[name] = size, tensor
        self._define_all()

    @property
    def learned(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self._learned.items()}

    def origin(self, name: str) -> str:
        """Where a size has come from, for a message."""
        if name in self._given:
            return "as given"
        if name in self._learned:
            return f"from '{self._learned[name][1]}'"
        return f"from {self._sizes[name].value}"

    def missing_keys(self, name: str) -> list[str]:
        """The keys of the config that would tell an unknown size."""
        definitions = {each.name: each.value for each in self._definitions}
        pending, seen = [name], set()
        keys: list[str] = []
        while pending:
            expression = definitions.get(current := pending.pop(0))
            for each in () if expression is None else expression.names:
                is_key = each == current or each not in definitions
                if each not in seen and self.lookup(each) is None:
                    (keys if is_key else pending).append(each)
                    seen.add(each)
        return keys

    def _holds(self, statement: Statement) -> bool:
        return all(bool(self.evaluate(each.expression, statement.line)) == each.wanted for each in statement.conditions)

    def _is_in_doubt(self, rule: Rule) -> bool:
        """As when no config says whether the head is tied. Then the tensors decide."""
        return any(self.evaluate(each.expression, rule.line) is None for each in rule.conditions)

    def _define_all(self) -> None:
        self._known = {**self.learned, **self._given}
        for definition in self._definitions:
            if definition.name not in self._measured:
                self._define(definition)

    def _define(self, definition: Definition) -> None:
        """The first definition that has a value counts."""
        if definition.value is not None and self._known.get(definition.name) is None:
            self._known[definition.name] = self.evaluate(definition.value, definition.line)
