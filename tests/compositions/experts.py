import numpy as np

from tests.compositions import composition, ort
from tests.compositions.weight_formats import unpacked


@composition
def MoEPacked(
    input,
    router_probs,
    gate_weights,
    up_weights,
    down_weights,
    router_weights,
    *,
    gate_type,
    down_type,
    up_type=-1,
    k=1,
    activation_type="swiglu",
    normalize_routing_weights=1,
    routing_epsilon=0.0,
    routed_scaling_factor=1.0,
):
    def project(x, weights, packed_type):
        return ort.MatMul(x, unpacked(weights, packed_type, x.shape[-1]).swapaxes(1, 2))

    tokens = input.reshape(-1, input.shape[-1])
    gate = project(tokens, gate_weights, gate_type)
    if activation_type == "swiglu":
        hidden = ort.Mul(ort.Mul(gate, ort.Sigmoid(gate)), project(tokens, up_weights, up_type))
    else:
        hidden = ort.Mul(gate, ort.Relu(gate))
    of_each_expert = project(hidden, down_weights, down_type).swapaxes(0, 1)

    _, chosen = ort.TopK(router_probs, np.array([k]), outputs=2)
    weights = ort.Softmax(router_probs) if router_weights is None else router_weights
    weights = ort.GatherElements(weights, chosen, axis=1)
    if normalize_routing_weights:
        weights = ort.Div(weights, ort.Add(ort.ReduceSum(weights, np.array([1])), routing_epsilon))
    results = np.take_along_axis(of_each_expert, chosen[..., None], axis=1)
    return ort.MatMul(ort.Mul(weights, routed_scaling_factor)[:, None], results).reshape(input.shape)
