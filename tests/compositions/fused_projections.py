import numpy as np

from tests.compositions import composition, contrib, ort


def _project(x, B, scales, bias=None, **attributes):
    return contrib.MatMulNBits(x, B, scales, None, None, bias, K=x.shape[-1], N=len(B), **attributes)


def _normalize(A, skip, scale, epsilon):
    total = A if skip is None else ort.Add(A, skip)
    return total if scale is None else ort.SimplifiedLayerNormalization(total, scale, epsilon=epsilon), total


@composition
def MatMulNBitsMlp(A, skip, norm_scale, *weights, K, N, activation, epsilon=1e-5, **attributes):
    x, total = _normalize(A, skip, norm_scale, epsilon)
    gate, up = _project(x, *weights[:3], **attributes), _project(x, *weights[3:], **attributes)
    return ort.Mul(ort.Mul(gate, ort.Sigmoid(gate)), up), total


@composition
def MatMulNBitsQkv(A, skip, norm_scale, *weights, K, Nq, Nkv, epsilon=1e-6, **attributes):
    x, total = _normalize(A, skip, norm_scale, epsilon)
    return *(_project(x, *weights[start : start + 3], **attributes) for start in (0, 3, 6)), total


@composition
def MatMulNBitsQLoRA(X, W, scales, *lora, K, N, bits=4, block_size=32, lora_bits=8, lora_block_size=32, **accuracy):
    adapter = {"bits": lora_bits, "block_size": lora_block_size}
    down = _project(X, *lora[:2], **adapter, **accuracy)
    base = _project(X, W, scales, bits=bits, block_size=block_size, **accuracy)
    return ort.Add(base, _project(down, *lora[2:], **adapter))


@composition
def RouterGateUpProj(X, W, *, router_size, activation="swiglu", limit=0.0, activation_alpha=1.0, activation_beta=0.0):
    router, halves = np.split(ort.MatMul(X, W), [router_size], axis=-1)
    gate, up = np.split(halves, 2, axis=-1)
    if limit > 0:
        gate, up = ort.Min(gate, limit), ort.Clip(up, -limit, limit)
    return router, ort.Mul(contrib.QuickGelu(gate, alpha=activation_alpha), ort.Add(up, activation_beta))
