"""The conformance suite: one item for each op and backend that the run options select."""

from collections.abc import Callable
from pathlib import Path

import pytest

from conformance.run.cell import CellResult
from reports.text import explain, limit_text, printable


def test_op(op: str, backend: str, judge: Callable[[str, str], CellResult], pytestconfig: pytest.Config) -> None:
    result = judge(op, backend)
    cell = result.cell
    if new := [finding for finding in result.findings if not finding.known]:
        pytest.fail("\n\n".join(explain(finding, Path(pytestconfig.option.out)) for finding in new), pytrace=False)
    if cell.new_limits and (cell.judged or cell.inconclusive):  # the run fails for those of an op that never ran, too
        pytest.fail("\n".join(printable(f"limit: {limit_text(one)}") for one in cell.new_limits), pytrace=False)
    if pytestconfig.option.strict and cell.shortfall:
        pytest.fail(f"--strict: {cell.shortfall}", pytrace=False)
    if not cell.counts["pass"]:
        if cell.known:
            excuses = ", ".join(finding.known for finding in result.findings if finding.known and finding.count)
            pytest.xfail(f"every case that was not refused shows a known finding: {excuses}")
        if not cell.refusals:
            pytest.skip("no generated case is within --where, --like or the types of --ops-config")
        pytest.skip(printable(f"unsupported: {max(cell.refusals, key=cell.refusals.__getitem__)}"))
    if cell.fused == 0:
        pytest.skip("none of its graphs was fused, so it has tested no fusion")
    if cell.status != "confirmed":
        pytest.skip(f"unconfirmed: {cell.counts['pass']} cases agree with an oracle that nothing has checked yet")
