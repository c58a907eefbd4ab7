from conformance.rules import rule

rule("GatherND", gaps=["Negative indices are not mentioned. As in ONNX Runtime, they count from the end."])
rule("DynamicSlice", gaps=["Negative axes are not mentioned. As in ONNX Runtime, they count from the back."])
rule("ExpandDims", gaps=["A negative `axis` is not mentioned. As in NumPy, -1 appends an axis."])
rule(
    "Pad",
    gaps=[
        "Whether elements are removed before others are added is not stated. As in ONNX Runtime they are, but "
        "generated models reflect only elements that remain, and none twice.",
    ],
)
rule(
    "Range",
    reason=(
        "A float range may be built by adding `delta` again and again. Its last element may be there or not if "
        "only a rounding keeps it short of `limit`."
    ),
    gaps=["As in ONNX's Range, the result is empty if `delta` leads away from `limit`."],
)
rule("Crop", gaps=["`border` is optional but has no default. Beside `scale`, it is taken as zero."])
