"""Reads what ONNX Runtime tells only in its log."""

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

CPU = "CPUExecutionProvider"
TAKES_NO_NODE = "the provider takes no node of this model"


def with_log(start_a_session: Callable[[], Any]) -> tuple[Any, str]:
    """The session, and what it wrote to the standard error while it started."""
    kept = os.dup(2)
    with tempfile.TemporaryFile() as log:
        try:
            os.dup2(log.fileno(), 2)
            session = start_a_session()
        finally:
            os.dup2(kept, 2)
            os.close(kept)
        log.seek(0)
        return session, log.read().replace(b"\0", b"").decode("utf-8", "replace")  # on Windows it is UTF-16


def placements(verbose_log: str) -> dict[str, list[str]]:
    """By provider, its nodes as "name (op)". Where one provider has them all, the log does not list them.

    `get_provider_graph_assignment_info` is no substitute: older releases lack it, and it is recorded before the float16
    nodes that no provider took are put on the CPU between Casts.
    """
    placed: dict[str, list[str]] = {}
    nodes: list[str] = []
    for line in re.findall(r"VerifyEachNodeIsAssignedToAnEp\] ([^\r\n]*)", verbose_log):
        if provider := re.match(r" (?:All nodes|Node\(s\)) placed on \[(.*)\]", line):
            nodes = placed.setdefault(provider[1], [])
        elif node := re.match(r"  (\S+) \((.*)\)", line):
            nodes.append(f"{node[2] or 'unnamed'} ({node[1]})")
    return placed
