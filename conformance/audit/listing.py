"""The contrib ops of models, with each backend's standing on them. Nothing runs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from backends.kinds import BackendSpec
from conformance.known.entries import KnownFinding
from conformance.model_file import ModelFile, is_contrib, nodes_within
from conformance.ops import KERNELS, recorded_evidence, status_of
from reports.records import Run
from reports.text import cell_text, counted, printable


def contrib_ops(model: ModelFile) -> Counter[str]:
    return Counter(node.op_type for node in nodes_within(model.proto.graph) if is_contrib(node))


def _standing(op: str, spec: BackendSpec, known: Sequence[KnownFinding], results: Run | None) -> Text:
    cells = (cell for cell in results.cells if (cell.op, cell.backend) == (op, spec.name)) if results else iter(())
    if cell := next(cells, None):
        return cell_text(cell)
    if (status := status_of(op).status) in ("exempt", "missing"):
        return Text(f"{status} op", "dim")
    if spec.name not in KERNELS:
        return Text("no record: give --results", "dim")
    faults = sum(entry.backend == spec.kind and entry.suite == "ops" and op in entry.op for entry in known)
    said = counted(faults, "known fault")
    if KERNELS[spec.name] in recorded_evidence().get(op, []):
        return Text(f"passes, but {said}", "yellow") if faults else Text("passes", "green")
    return Text(f"hardly passes: {said}", "red") if faults else Text("unsupported", "red")


def listing(
    models: Mapping[str, Counter[str]], specs: Sequence[BackendSpec], known: Sequence[KnownFinding], results: Run | None
) -> Table:
    table = Table("op", "nodes", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in (*(spec.name for spec in specs), *["models"] * (len(models) > 1)):
        table.add_column(Text(printable(heading)), overflow="fold")
    for op, count in sum(models.values(), Counter[str]()).most_common():
        users = ", ".join(f"{name} ({ops[op]})" for name, ops in models.items() if op in ops)
        standings = (_standing(op, spec, known, results) for spec in specs)
        table.add_row(Text(printable(op)), str(count), *standings, *[Text(printable(users))] * (len(models) > 1))
    return table
