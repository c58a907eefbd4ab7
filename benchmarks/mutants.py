"""Defects that nobody has thought of: one small change to the source of an op's formula, such as `<` for `<=`."""

import ast
import copy
import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from random import Random
from types import CodeType, FrameType, FunctionType
from typing import Any

from backends import oracle
from backends.oracle.driver.evaluation import Evaluation, evaluate
from benchmarks.defects import Defect, outputs_of
from generators.case import Case
from generators.dtypes import Array

KIND = "a change to the formula's source"
_ORACLE = Path(oracle.__file__).parent
_LAYERS = ("attending", "layers", "quantization", "requantization", "rotary", "windows")  # the rest of `core` is bounds
_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}


def _changes(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Each is a field of the node, with a wrong value for it."""
    if isinstance(node, ast.BinOp | ast.AugAssign | ast.BoolOp) and type(node.op) in _OPERATORS:
        yield "op", _OPERATORS[type(node.op)]()
    if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.Div):
        neutral = int(isinstance(node.op, ast.Mult | ast.Div))
        yield "right" if isinstance(node, ast.BinOp) else "value", ast.Constant(neutral)  # a term is forgotten
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _OPERATORS:
        yield "ops", [_OPERATORS[type(node.ops[0])](), *node.ops[1:]]
    if isinstance(node, ast.If | ast.IfExp):
        yield from (("test", ast.Constant(always)) for always in (False, True))
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield from (("value", node.value + step) for step in (-1, 1))
    if isinstance(node, ast.Constant) and type(node.value) is float:
        yield "value", node.value * 1.01


def _lines_run(cases: Sequence[Case]) -> set[tuple[str, int]]:
    """As a module's name and a line's number."""
    lines = set()

    def in_a_formula(frame: FrameType, event: str, _: object) -> Any:
        lines.add((frame.f_globals["__name__"], frame.f_lineno))
        return in_a_formula

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        return in_a_formula if _holds_formulas(frame.f_code.co_filename) else None

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        for case in cases:
            evaluate(case)
    finally:
        sys.settrace(earlier)
    return lines


@cache
def _holds_formulas(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(_ORACLE) and (path.parent.name not in ("core", "driver") or path.stem in _LAYERS)


@cache
def _functions(module_name: str) -> list[tuple[FunctionType, ast.FunctionDef]]:
    """Without those that a change would spoil for good, being cached, or that might never end."""
    module, found = sys.modules[module_name], []
    for statement in ast.parse(inspect.getsource(module)).body:
        owner = getattr(module, statement.name) if isinstance(statement, ast.ClassDef) else module
        for tree in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if isinstance(tree, ast.FunctionDef) and not any(isinstance(node, ast.While) for node in ast.walk(tree)):
                function = vars(owner).get(tree.name)
                function = function.fget if isinstance(function, property) else function
                if isinstance(function, FunctionType) and not function.__closure__:
                    found.append((function, tree))
    return found


def _nodes(tree: ast.FunctionDef) -> list[ast.AST]:
    return [node for statement in tree.body for node in ast.walk(statement)]


def _with_code(function: FunctionType, code: CodeType, case: Case, _: Evaluation) -> list[Array]:
    right, function.__code__ = function.__code__, code
    try:
        return outputs_of(evaluate(case))
    finally:
        function.__code__ = right


def _mutant(function: FunctionType, tree: ast.FunctionDef, number: int, field: str, value: Any) -> Defect:
    tree = copy.deepcopy(tree)
    node = _nodes(tree)[number]
    before = ast.unparse(node).partition("\n")[0]
    setattr(node, field, value)
    after = ast.unparse(ast.fix_missing_locations(node)).partition("\n")[0]
    module = compile(ast.Module([tree], []), function.__code__.co_filename, "exec")
    code = next(one for one in module.co_consts if isinstance(one, CodeType) and one.co_name == tree.name)
    place = f"{tree.name}, at {getattr(node, 'lineno', 0)}:{getattr(node, 'col_offset', 0)}"
    return Defect(KIND, f"{place}: `{before}` becomes `{after}`", partial(_with_code, function, code))


def mutants_of(op: str, cases: Sequence[Case], seed: int, count: int) -> list[Defect]:
    """Among the lines that these cases run. Many have no effect, or only raise an exception."""
    lines = _lines_run(cases)
    changes = [
        (function, tree, number, *change)
        for module in sorted({module for module, _ in lines})
        for function, tree in _functions(module)
        for number, node in enumerate(_nodes(tree))
        if (module, getattr(node, "lineno", 0)) in lines
        for change in _changes(node)
    ]
    return [_mutant(*one) for one in Random(f"{seed} {op}").sample(changes, min(count, len(changes)))]
