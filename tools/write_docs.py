"""Rewrite the pages of docs/reference from the code and the known findings: `python -m tools.write_docs`."""

from collections import Counter, defaultdict
from pathlib import Path

import jinja2

from backends.kinds import TOOLS
from conformance.known.entries import KnownFinding
from conformance.known.load import BUILT_IN, load_known
from conformance.ops import recorded_evidence, status_of
from conformance.rules import rule_of
from generators.conditions import forbids
from generators.graphs.mutations import KINDS
from generators.graphs.patterns import PATTERNS
from generators.ops import GENERATORS
from generators.real import architectures, nodes_by_architecture
from generators.schema import CONTRIB_DOMAIN, schemas
from generators.traits import named_value
from tools.described import commands, result_records

DOCS = Path(__file__).parents[1] / "docs" / "reference"
TEMPLATES = Path(__file__).with_name("templates")


def _trigger(entry: KnownFinding) -> str:
    def condition(key: str, values: tuple[str, ...]) -> str:
        negated, shown = forbids(values), "/".join(map(named_value, values))
        return f"`{key}{'!=' if negated else '='}{shown}`"

    alternatives = [", ".join(condition(*pair) for pair in traits.items()) for traits in entry.traits]
    processor = f" (processor: {', '.join(entry.cpu)})" if entry.cpu else ""
    return ("; or ".join(filter(None, alternatives)) or "any case") + processor


def _symptom(entry: KnownFinding) -> str:
    kinds = {
        "error": entry.error,
        "crash": entry.crash,
        "timeout": entry.timeout,
        "wrong shape": entry.wrong_shape,
        "missing output": entry.missing,
        "wrong values": entry.wrong_values,
    }
    text = "; ".join([*entry.diagnosis, *(kind for kind, is_taken in kinds.items() if is_taken)])
    return f"{text} (**broad**)" if entry.broad else text


def _grouped(pairs: list[tuple[str, str]]) -> dict[tuple[str, ...], list[str]]:
    """Texts by the ops that share them."""
    ops_by_text, texts_by_ops = defaultdict(list), defaultdict(list)
    for op, text in pairs:
        ops_by_text[text].append(op)
    for text, ops in ops_by_text.items():
        texts_by_ops[tuple(ops)].append(text)
    return dict(texts_by_ops)


def pages() -> dict[str, str]:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {
        "cell": lambda text: " ".join(text.split()).replace("|", "\\|"),
        "trigger": _trigger,
        "symptom": _symptom,
    }
    faults = defaultdict(list)
    for entry in sorted(load_known(), key=lambda entry: (entry.backend, entry.op, entry.id)):
        faults[entry.backend].append(entry)
    rules = {op: rule_of(op) for op in GENERATORS}
    readings = [(op, f"**{name.text}**: {why}") for op, rule in rules.items() for name, why in rule.accepts.items()]
    contrib = [op for op, schema in schemas().items() if schema.domain == CONTRIB_DOMAIN]
    facts = {
        "schemas": dict(sorted(schemas().items())),
        "generators": GENERATORS,
        "rules": rules,
        "status_of": status_of,
        "counts": Counter(status_of(op).status for op in contrib),
        "evidence": recorded_evidence(),
        "strongest": Counter(next(iter(recorded_evidence().get(op, [])), "") for op in contrib),
        "faults": faults,
        "witness": lambda entry: f"../../{entry.witness.relative_to(BUILT_IN.parents[1]).as_posix()}",
        "gaps": _grouped([(op, gap) for op, rule in rules.items() for gap in rule.gaps]),
        "readings": _grouped(readings),
        "commands": list(commands()),
        "records": result_records(),
        "architectures": architectures(),
        "nodes_by_architecture": nodes_by_architecture(),
        "patterns": sorted(PATTERNS.items()),
        "tools": TOOLS,
        "mutations": {name: (kind.changes.__doc__ or "").partition("\n")[0] for name, kind in sorted(KINDS.items())},
    }
    return {
        name.removesuffix(".jinja"): environment.get_template(name).render(facts)
        for name in environment.list_templates()
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text, encoding="utf-8", newline="\n")
