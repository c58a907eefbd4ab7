from conformance.rules import rule

_NEAR_TIES = "A place in a selection is open if a near tie could put another entry there. Exact ties are judged."
_GAPS = [
    "At which position a block or entry is rotated is stated only in part. As in the CUDA kernel, it is that of its "
    "first token.",
    "A query sees the compressed entries whose windows are complete at its position, as in the CUDA kernel.",
    "Rows of a state beyond its length are open.",
]

rule("SparseAttentionIndexer", reason=_NEAR_TIES, gaps=_GAPS)
rule(
    "PackedSparseAttentionIndexer",
    reason=_NEAR_TIES,
    gaps=[
        *_GAPS,
        "The schema barely describes IndexShare. As in the CUDA kernel, a reuse has one token for each request and "
        "no query rows, and passes on the merged selection unless its status is not 0.",
    ],
)
