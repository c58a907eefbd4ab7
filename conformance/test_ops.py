"""The conformance suite: one item for each op and backend that the run options select.

An item fails for a new finding, or for a new limit of an op that runs. It is an expected failure if no case passed and
known findings excuse the failures. It is skipped if no case passed otherwise, if no graph was fused, or if the op's
oracle is unconfirmed.
"""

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
    # The new limits of an op that never ran fail only the run, not the item.
    if cell.new_limits and (cell.judged or cell.inconclusive):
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
        pytest.skip("none of this pattern's graphs was fused, so no fusion was tested")
    if cell.status != "confirmed":
        pytest.skip(f"unconfirmed: {cell.counts['pass']} cases agree with an oracle that nothing has checked yet")
