import numpy as np

from tests.compositions import composition, contrib, ort


@composition
def HyperConnectionLowRankMix(
    streams,
    norm_scale,
    down_weight,
    up_weight,
    inject_weight,
    prev_block_output,
    prev_post_gate,
    *,
    num_branches,
    epsilon=1e-5,
    silu_alpha=1.0,
    reduction_scale=1.0,
    gate_div=1.0,
    gate_mul=1.0,
):
    if prev_block_output is not None:
        streams = contrib.HyperConnectionPostMix(streams, prev_block_output, prev_post_gate, num_branches=num_branches)
    grouped = streams.reshape(*streams.shape[:-1], num_branches, -1)
    mean_square = ort.ReduceMean(ort.Mul(grouped, grouped), np.array([-1]))
    hn = ort.Mul(ort.Div(grouped, ort.Sqrt(ort.Add(mean_square, epsilon))).reshape(streams.shape), norm_scale)
    z = ort.Mul(ort.MatMul(hn, down_weight), silu_alpha)
    gates = ort.Sigmoid(ort.MatMul(ort.Mul(z, ort.Sigmoid(z)), up_weight))
    return (
        contrib.HyperConnectionPreMix(hn, gates, num_branches=num_branches, reduction_scale=reduction_scale),
        ort.Mul(ort.Sigmoid(ort.Div(ort.MatMul(hn, inject_weight), gate_div)), gate_mul),
        streams,
    )
