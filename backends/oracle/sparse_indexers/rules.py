"""The rules of validity that the dense and the packed indexer share."""

from backends.oracle.attention.rules import check_absent, check_given, check_values
from backends.oracle.cached_attention.rules import computes_booleans
from backends.oracle.core.validity import Validity
from generators.dtypes import Array


def check_policy(node: Validity, of_qsa: tuple[str, ...], of_csa: tuple[str, ...]) -> None:
    """The attributes, and the op's own inputs that only one policy has. Names `width`, that of a selection."""
    node.one_of("policy_mode", "qsa", "csa")
    node.at_least(1, "compress_ratio")
    node.at_least(0, "epsilon")
    reason = f"when `policy_mode` is {node.policy_mode}"
    projections = "gate", "position_bias", "head_weights", "position_ids"
    for name in ("index_topk", "head_weight_scale") if node.policy_mode == "qsa" else ("token_budget",):
        node.check(name not in node.case.attributes, f"`{name}` must be omitted {reason}")
    if node.policy_mode == "qsa":
        node.require("token_budget > 0", "token_budget % compress_ratio == 0")
        node.let(width=node.token_budget + node.compress_ratio - 1)
        check_absent(node, reason, *projections, *of_csa)
    else:
        node.require("index_topk > 0")
        node.let(width=node.index_topk)
        check_given(node, reason, "key", *projections)
        check_absent(node, reason, *of_qsa)


def check_projections(node: Validity, queries: str, keys: str) -> None:
    """`queries` and `keys` are the forms of the leading axes. Names `key_size`, that of a key before it is pooled."""
    for name in ("query_norm_weight", "key_norm_weight"):
        node.shape(name, "head_size")
    node.shape("query", f"{queries}, hidden")
    node.require("head_size > 0", "hidden % head_size == 0")
    node.let(num_heads=node.hidden // node.head_size - (not node.has("key")))
    node.check(node.num_heads > 0, "`query` must hold a head, and without `key` the keys too")
    node.let(key_size=node.head_size * (1 if node.policy_mode == "qsa" else 2))
    for name in ("key", "gate"):
        node.shape(name, f"{keys}, key_size")
    node.shape("position_bias", "compress_ratio, key_size")
    node.shape("head_weights", f"{queries}, num_heads")
    node.shape("position_ids", keys)


def check_tables(node: Validity, last_positions: Array) -> None:
    """`last_positions` are the highest at which something is rotated, apart from `position_ids`."""
    per_request = node.shape("cos_cache", "table_rows, rotary_width", "batch, table_rows, rotary_width")
    node.shape("sin_cache", "batch, table_rows, rotary_width" if per_request else "table_rows, rotary_width")
    node.require("table_rows > 0")
    if node.policy_mode == "qsa":
        node.require("0 < rotary_width <= head_size", "rotary_width % 2 == 0")
    else:
        node.require("0 < 2 * rotary_width <= head_size")
    node.within("position_ids", 0, node.table_rows - 1)
    check_values(node, "the positions in `cos_cache`", last_positions, 0, node.table_rows - 1)


def computes_ranking(node: Validity, queries: int, entries: int) -> None:
    """The scores of `queries` at once, and each entry held against each other."""
    node.computes(queries, node.num_heads, entries)
    computes_booleans(node, entries, entries)
