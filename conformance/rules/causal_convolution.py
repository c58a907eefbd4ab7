from conformance.rules import rule

rule(
    "CausalConvWithState",
    gaps=[
        "For an `ndim` of 2 or 3, the padding of the axes that are not causal is not stated. The output keeps their "
        "size, so a kernel of odd size is centred, among zeros. One of even size is not judged.",
        "For an `ndim` of 2 or 3, the state is the input's last positions along the causal axis, as in ONNX Runtime's "
        "shape inference. None of its kernels runs these forms.",
    ],
)
