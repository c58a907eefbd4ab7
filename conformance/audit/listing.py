"""The contrib ops of models, with each backend's standing on small cases in the forms of their nodes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.table import Table
from rich.text import Text

from backends.process import Backend
from conformance.model_file import ModelFile, is_contrib, nodes_within
from conformance.ops import status_of
from conformance.run.job import Job
from conformance.subsets import node_forms, within_reach
from conformance.triage.classify import Classifier
from generators.conditions import Conditions
from generators.drawing import draw_profile
from generators.errors import InputError
from generators.ops import GENERATORS
from reports.records import Run
from reports.text import cell_text, printable

_CASES_OF_A_FORM = 8
# A model's file does not tell the sizes and values at its nodes. They are seldom as odd as drawn ones, so the odd
# cases are left out.
_ORDINARY = (("empty", ("no",)), ("consumer", ("no",)))


@dataclass(frozen=True)
class ModelOps:
    counts: Counter[str]
    forms: dict[str, list[Conditions]]


def model_ops(model: ModelFile) -> ModelOps:
    counts = Counter(node.op_type for node in nodes_within(model.proto.graph) if is_contrib(node))
    return ModelOps(counts, node_forms(model, GENERATORS))


def _on_a_form(op: str, form: Conditions, classifier: Classifier) -> tuple[str, str]:
    """How a backend does on a few small cases of the op in this form: the words for the table, and their style."""
    drawn = draw_profile("small", op, 0, _CASES_OF_A_FORM, [within_reach(op, (*form, *_ORDINARY))])
    found = [classified for _, _, classified in classifier.classify_drawn(drawn)]
    verdicts = {one.result.verdict for one in found}
    known = ", ".join(sorted({entry.id for one in found for entry in one.known}))
    if new := next((cause for one in found for cause in one.new), None):
        return f"fails: {new}", "bold red"
    if known:
        return (f"passes, except for {known}", "yellow") if "pass" in verdicts else (f"fails: {known}", "red")
    if "pass" in verdicts:
        return ("passes", "green") if any(not one.result.loose for one in found) else ("passes loosely", "magenta")
    return ("unsupported", "red") if verdicts == {"unsupported"} else ("not judged", "dim")


def _standing(op: str, forms: Sequence[Conditions], backend: Backend, job: Job, results: Run | None) -> Text:
    cells = (one for one in results.cells if (one.op, one.backend) == (op, backend.spec.name)) if results else iter(())
    if cell := next(cells, None):
        return cell_text(cell)
    if (status := status_of(op).status) in ("exempt", "missing"):
        return Text(f"{status} op", "dim")
    try:
        classifier = Classifier(backend, [entry for entry in job.known_for(backend) if entry.is_about(op)])
    except InputError as error:
        return Text(printable(str(error)), "dim")
    said = Counter(_on_a_form(op, form, classifier) for form in forms)
    texts = []
    for (words, style), count in said.items():
        share = f" in {count} of {len(forms)} forms" if len(said) > 1 else ""
        texts.append(Text(printable(words) + share, style))
    return Text("; ").join(texts)


def listing(models: Mapping[str, ModelOps], job: Job, results: Run | None) -> Table:
    table = Table("op", "nodes", box=box.SIMPLE_HEAD, pad_edge=False)
    headings = list(job.backends)
    if len(models) > 1:
        headings.append("models")
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for op, count in sum((one.counts for one in models.values()), Counter[str]()).most_common():
        users = ", ".join(f"{name} ({one.counts[op]})" for name, one in models.items() if op in one.counts)
        forms = list(dict.fromkeys(form for one in models.values() for form in one.forms.get(op, ())))
        standings = (_standing(op, forms, backend, job, results) for backend in job.backends.values())
        row: list[Text | str] = [Text(printable(op)), str(count), *standings]
        if len(models) > 1:
            row.append(Text(printable(users)))
        table.add_row(*row)
    return table
