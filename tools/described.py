"""Reads what the code says of its commands and of its records, for the reference pages."""

import argparse
import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from conformance.cli import _parser
from reports import records


@dataclass(frozen=True)
class Command:
    name: str
    description: str  # in Markdown
    arguments: list[tuple[str, str]]  # each as it is typed, with its meaning


def _argument(action: argparse.Action) -> tuple[str, str]:
    value = "|".join(action.choices) if action.choices else str(action.metavar or "")
    if action.nargs in ("+", "*"):
        value += "..."
    return " ".join(filter(None, [*action.option_strings, value])), (action.help or "") % vars(action)


def commands() -> Iterator[Command]:
    (subparsers,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in subparsers.choices.items():
        shown = [one for one in parser._actions if one.dest != "help" and one.help != argparse.SUPPRESS]
        with_examples = re.sub(r"(?m)^  opconform", "    opconform", parser.description.strip())
        yield Command(name, with_examples, list(map(_argument, shown)))


@dataclass(frozen=True)
class Field:
    name: str
    meaning: str
    record: str  # the kind of record that it holds, if any


@dataclass(frozen=True)
class Record:
    name: str
    description: str
    fields: list[Field]


def _comment(field: ast.AnnAssign, lines: list[str]) -> str:
    """The comment at the end of the field's line, or else the lines of comment just above it."""
    if beside := lines[field.lineno - 1].partition("  # ")[2]:
        return beside
    above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: field.lineno - 1]))
    return " ".join(line.strip("# ") for line in reversed(list(above)))


def result_records() -> list[Record]:
    """The top level comes first, and then each kind of record in the order in which it is referred to."""
    source = Path(records.__file__).read_text(encoding="utf-8")
    classes = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
    names, found = ["Run"], []
    for name in names:
        fields = []
        for field in (node for node in classes[name].body if isinstance(node, ast.AnnAssign)):
            held = next((word for word in re.findall(r"\w+", ast.unparse(field.annotation)) if word in classes), "")
            if held and held not in names:
                names.append(held)
            fields.append(Field(ast.unparse(field.target), _comment(field, source.splitlines()), held))
        found.append(Record(name, ast.get_docstring(classes[name]) or "", fields))
    return found
