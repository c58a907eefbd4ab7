"""Relations between the sizes of an attention case."""

from generators.case import Case
from generators.traits import ABSENT, op_traits


@op_traits("Attention", "MultiHeadAttention", "QAttention")
def _shapes(case: Case) -> dict[str, str | bool]:
    first, *_ = inputs = [given for given in case.inputs if given]
    batch, queries = first.value.shape[:2]
    mask = case.value("key_padding_mask" if case.op == "MultiHeadAttention" else "mask_index")
    if mask is None:
        form = ABSENT
    elif mask.ndim == 1:
        form = "ends" if len(mask) == batch else "ends and starts" if len(mask) == 2 * batch else "ends and offsets"
    else:
        form = {2: "per key", 3: "per query"}.get(mask.ndim, "square")
    return {
        "mask form": form,
        "one query": queries == 1,
        "32 queries or more": queries >= 32,
        "as many queries as heads": queries == case.attributes.get("num_heads") and queries > 1,
        "empty initializer": any(given.constant and not given.value.size for given in inputs),
    }


@op_traits("Attention")
def _widths(case: Case) -> dict[str, str | bool]:
    query_width, *_ = case.attributes.get("qkv_hidden_sizes") or [case["weights"].shape[-1] // 3]
    return {"input is as wide as Q": case["input"].shape[-1] == query_width}
