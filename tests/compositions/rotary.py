import ml_dtypes
import numpy as np

from tests.compositions import composition, contrib, ort


@composition
def GemmaRotaryEmbedding(emb, q, q_rot, k, k_rot):
    cos, sin = (function(emb).astype(np.float16).astype(np.float32)[:, None] for function in (ort.Cos, ort.Sin))
    return tuple(ort.Add(ort.Mul(x, cos), ort.Mul(turned, sin)) for x, turned in ((q, q_rot), (k, k_rot)))


@composition
def RMSNormRotary(X, scale, position_ids, cosine, sine, _, *, rotary_embedding_dim, **attributes):
    def holds_bfloat16(array):
        return np.array_equal(array.astype(ml_dtypes.bfloat16).astype(np.float32), array)

    start = attributes.get("input_start", 0)
    normalized = ort.SimplifiedLayerNormalization(
        X[..., start : start + len(scale)], scale, epsilon=attributes.get("epsilon", 1e-6)
    )
    # The dtypes decide whether there is a rounding, and only the values come here.
    if holds_bfloat16(cosine) and holds_bfloat16(X) and not attributes.get("output_fp16"):
        if len(np.unique(X)) < 12:
            raise NotImplementedError("`X` could be of either 16-bit type")
        normalized = normalized.astype(ml_dtypes.bfloat16).astype(np.float32)
    batch, sequence, heads, _ = X.shape
    tokens = (1, batch * sequence) if attributes.get("flatten_batch") else (batch, sequence)
    Y = contrib.RotaryEmbedding(
        normalized.reshape(*tokens, -1),
        position_ids,
        cosine,
        sine,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
        is_packed_batching=1,
    )
    return Y, normalized
