"""List the ops with the evidence that our formula for each is right, or one op's traits.

opconform ops --traits MatMulNBits
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter

_LIST_SCHEMAS = """
from onnxruntime.capi._pybind_state import get_all_operator_schema
print(*(schema.name for schema in get_all_operator_schema() if schema.domain == "com.microsoft"))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--traits", metavar="NAME", help="list this op's traits and their values, for --where and for claims"
    )


def _installed_contrib_ops() -> list[str]:
    """The contrib ops of the installed onnxruntime, which may be newer than the suite. Empty if it is missing."""
    from backends.worker_process import TELEMETRY_OFF

    command = [sys.executable, "-P", "-c", _LIST_SCHEMAS]
    listing = subprocess.run(command, env=os.environ | TELEMETRY_OFF, capture_output=True, text=True, check=False)
    return listing.stdout.split() if listing.returncode == 0 else []


def _print_traits(name: str, as_json: bool) -> None:
    from conformance.ops import select_ops
    from generators.errors import InputError
    from generators.trait_values import drawn_values, in_order

    op, *others = select_ops([name])
    if others:
        raise InputError(f"--traits takes one op, and {name} matches {op}, {', '.join(others)}")
    traits = {key: in_order(values) for key, values in sorted(drawn_values(op).items(), key=lambda one: "." in one[0])}
    width = max(map(len, traits))
    lines = (f"{key:<{width}}  {', '.join(values)}" for key, values in traits.items())
    print(json.dumps(traits, indent=1) if as_json else "\n".join(lines))


def main(options: argparse.Namespace) -> int:
    if options.traits:
        _print_traits(options.traits, options.json)
        return 0
    from conformance.ops import evidence_of, status_of
    from generators.schema import CONTRIB_DOMAIN, schemas

    domains = dict.fromkeys(_installed_contrib_ops(), CONTRIB_DOMAIN)
    domains |= {op: schema.domain for op, schema in schemas().items()}
    rows = [
        {"op": op, "domain": domain, **vars(status_of(op)), "evidence": evidence_of(op)}
        for op, domain in sorted(domains.items())
    ]
    if options.json:
        print(json.dumps(rows, indent=1))
        return 0
    width = max(map(len, domains))
    for row in rows:
        print(f"{row['op']:<{width}}  {row['domain'] or 'ai.onnx':<13}  {row['status']:<11}  {row['reason']}")
    print(", ".join(f"{count} {status}" for status, count in Counter(row["status"] for row in rows).most_common()))
    return 0
