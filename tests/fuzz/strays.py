"""Telling a deliberate error from one that only hides a parser's stray exception.

A parser may catch what a library or one decoding step raises: the `try` then has a single statement, and the exception
has passed through no other function of ours. Anything wider would catch the parser's own bugs too.
"""

import ast
import linecache
import traceback
from functools import cache

import ckport
from ckport._ir.errors import Bug

OURS = ("ckport", "ckport_plugins")


def find_stray(error, packages=OURS):
    """The first exception behind `error` that the code of `packages` did not mean to raise, or None."""
    while error is not None:
        if isinstance(error, Bug | MemoryError) or not _is_deliberate(error, packages):
            return error
        error = error.__cause__ or error.__context__  # also after `from None`
    return None


def _is_deliberate(error, packages):
    steps = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] in packages
    ]
    if isinstance(error, ckport.Error) or type(error).__module__.partition(".")[0] in packages or not steps:
        return True
    (frame, line), *deeper = steps
    return not deeper and line in _narrowly_guarded(frame.f_code.co_filename)


@cache
def _narrowly_guarded(file):
    """The lines of the simple statements that each have a `try` to themselves."""
    tries = [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.Try)]
    alone = [node.body[0] for node in tries if len(node.body) == 1]
    simple = [each for each in alone if isinstance(each, ast.Assign | ast.AnnAssign | ast.Expr | ast.Return)]
    return {line for each in simple for line in range(each.lineno, each.end_lineno + 1)}
