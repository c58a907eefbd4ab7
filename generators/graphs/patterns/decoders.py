"""The layers of decoders, as PyTorch's two exporters write Hugging Face's models."""

import numpy as np
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.activations import gelu_by_erf
from generators.graphs.patterns.parts import END, LOWEST, is_traced, linear, padding_mask, shape_from, size_of

_MOST_POSITIONS = 12


class _Attention:
    """The sizes of one layer, and its steps."""

    def __init__(self, g: GraphBuilder, has_cache: bool) -> None:
        self.g, self.traced = g, is_traced(g)
        self.batch, self.tokens, self.size = g.dim("batch", 2, 1), g.dim("tokens", 3, 2, 1), g.one_of("size", 8, 16)
        self.past = g.dim("past", 2, 3, 1) if has_cache else 0

    def by_head(self, x: Tensor, heads: int) -> Tensor:
        return self.g.Transpose(self.reshaped(x, heads, self.size), perm=[0, 2, 1, 3])

    def reshaped(self, x: Tensor, *sizes: int) -> Tensor:
        g = self.g
        if not self.traced:
            return g.Reshape(x, [self.batch, self.tokens, *sizes], allowzero=1)
        with g.surroundings():
            shape = shape_from(g, size_of(g, x, 0), size_of(g, x, 1), *sizes)
        return g.Reshape(x, shape, allowzero=0)

    def angles(self, size: int, form: str, rows_differ: bool) -> tuple[Tensor, Tensor]:
        """Their cosines and sines. If the rows differ, the first lags behind, as after padding on the left."""
        g, frequencies = self.g, 100.0 ** -(np.arange(0, size, 2) / size)
        counted = np.tile(self.past + np.arange(self.tokens), (self.batch, 1))
        if rows_differ:
            counted[0] = np.maximum(counted[0] - 1, 0)
        positions = g.leaf("position_ids", counted, np.int64, source="fed")
        if form == "table":  # before Transformers 4.38
            table = np.tile(np.outer(range(_MOST_POSITIONS), frequencies), 2)
            length = size_of(g, positions, 1) + np.int64(self.past)
            cos, sin = (
                g.Gather(g.Slice(g.leaf(name, values), [0], g.Unsqueeze(length, axes=[0]), [0], [1]), positions)
                for name, values in (("cos_cached", np.cos(table)), ("sin_cached", np.sin(table)))
            )
        else:
            wide = g.Cast(g.Unsqueeze(positions, axes=[1 if form == "MatMul" else 2]), to=TensorProto.FLOAT)
            if form == "MatMul":
                half = g.Transpose(g.leaf("inv_freq", frequencies[None, :, None]) @ wide, perm=[0, 2, 1])
            else:  # Transformers 5
                half = wide * g.leaf("inv_freq", frequencies)
            whole = g.Concat(half, half, axis=-1)
            cos, sin = g.Cos(whole), g.Sin(whole)
            cos, sin = (cos * 1, sin * 1) if self.traced else (cos, sin)  # the scaling of long contexts
        return g.Unsqueeze(cos, axes=[1]), g.Unsqueeze(sin, axes=[1])

    def rotated(self, x: Tensor, cos: Tensor, sin: Tensor, size: int) -> Tensor:
        g, straight = self.g, x * cos
        half = g.Unsqueeze(size_of(g, x, 3) / np.int64(2), axes=[0]) if self.traced else [size // 2]
        first, second = g.Slice(x, [0], half, [3], [1]), g.Slice(x, half, [END], [3], [1])
        return straight + g.Concat(g.Neg(second), first, axis=-1) * sin

    def cached(self, name: str, new: Tensor, heads: int) -> Tensor:
        if not self.past:
            return new
        present = self.g.Concat(self.g.fed(name, [self.batch, heads, self.past, self.size]), new, axis=-2)
        self.g.also_returns(present)
        return present

    def mask(self, form: str, padding: str = "right") -> Tensor | None:
        """A term for the scores. A padded query may see itself, so that no row is hidden as a whole."""
        g, total = self.g, self.past + self.tokens
        if form == "none":
            return None
        if form == "fed":
            return g.fed("attention_bias", [self.batch, 1, self.tokens, total])
        kept = g.Cast(g.Unsqueeze(padding_mask(g, self.batch, total, first=padding), axes=[1, 2]), to=TensorProto.BOOL)
        if form != "padding":
            distances = self.past + np.arange(self.tokens)[:, None] - np.arange(total)
            is_seen = (distances >= 0) & (distances < (2 if form == "sliding window" else total))
            kept = g.And(g.leaf("is_seen", is_seen[None, None], bool), kept)
            kept = g.Or(kept, g.leaf("is_own", (distances == 0)[None, None], bool))
        return g.Where(kept, 0, LOWEST)

    def attended(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        g, keys = self.g, self.g.Transpose(k, perm=[0, 1, 3, 2])
        is_eager = g.form("implementation", "sdpa", "eager") == "eager"
        scores = q @ keys * self.size**-0.5 if is_eager else (q * self.size**-0.25) @ (keys * self.size**-0.25)
        weights = g.Softmax(scores + mask if mask else scores, axis=-1)
        weights = weights if is_eager or not mask else g.Where(g.IsNaN(weights), 0, weights)
        return self.reshaped(g.Transpose(weights @ v, perm=[0, 2, 1, 3]), -1)


@pattern(fused_by="onnxscript")
def RotaryEmbedding(g: GraphBuilder) -> Tensor:
    layer, heads = _Attention(g, has_cache=True), g.dim("heads", 2, 1, 3)
    x = g.Transpose(g.fed("x", [layer.batch, layer.tokens, heads, layer.size]), perm=[0, 2, 1, 3])
    size = layer.size // 2 if g.form("is partial", False, False, True) else layer.size
    angles = layer.angles(size, g.form("angles", "MatMul", "Mul", "table"), rows_differ=True)
    if size == layer.size:
        return layer.rotated(x, *angles, size)
    turned = layer.rotated(g.Slice(x, [0], [size], [3], [1]), *angles, size)
    return g.Concat(turned, g.Slice(x, [size], [END], [3], [1]), axis=-1)


@pattern(becomes="MultiHeadAttention, Attention", fused_by="onnxscript")
def MultiHeadAttention(g: GraphBuilder) -> Tensor:
    """As in Whisper, BART and OPT."""
    keys = g.form("keys", "cached", "its own", "an encoder's")
    layer, heads = _Attention(g, has_cache=keys != "its own"), g.dim("heads", 2, 1, 3)
    width, biased = heads * layer.size, g.form("biased", True, False)
    x = g.fed("x", [layer.batch, layer.tokens, width])

    def projected(name: str) -> Tensor:
        return layer.by_head(linear(g, name, x, width, width, biased), heads)

    q = projected("q")
    if keys == "an encoder's":
        k, v = (g.fed(name, [layer.batch, heads, layer.past + layer.tokens, layer.size]) for name in "kv")
    else:
        k, v = layer.cached("past_key", projected("k"), heads), layer.cached("past_value", projected("v"), heads)
    return layer.attended(q, k, v, layer.mask(g.form("mask", "causal", "padding", "fed", "none")))


@pattern(fused_by="onnxscript")
def GroupQueryAttention(g: GraphBuilder) -> Tensor:
    """As in Llama, Mistral and Qwen, from the projections' results on."""
    step = g.form("step", "a chunk", "a prompt", "one token")
    layer = _Attention(g, has_cache=step != "a prompt")
    layer.batch, layer.tokens = 1 if step == "a chunk" else layer.batch, 1 if step == "one token" else layer.tokens
    groups, repeats = g.dim("key heads", 2, 1), g.one_of("heads of a group", 2, 3)
    q, k, v = (
        layer.by_head(g.fed(name, [layer.batch, layer.tokens, heads * layer.size]), heads)
        for name, heads in (("q", groups * repeats), ("k", groups), ("v", groups))
    )
    with g.surroundings():
        angles = layer.angles(layer.size, "MatMul", g.flag("positions lag"))
        q, k = layer.rotated(q, *angles, layer.size), layer.rotated(k, *angles, layer.size)

    def repeated(x: Tensor) -> Tensor:
        each = [layer.past + layer.tokens, layer.size]
        copies = g.Expand(g.Unsqueeze(x, axes=[2]), [layer.batch, groups, repeats, *each])
        return g.Reshape(copies, [layer.batch, groups * repeats, *each])

    k, v = repeated(layer.cached("past_key", k, groups)), repeated(layer.cached("past_value", v, groups))
    return layer.attended(q, k, v, layer.mask(g.form("mask", "causal", "sliding window", "fed"), padding="none"))


@pattern(becomes="SwiGLU, QuickGelu, Gelu, FastGelu")
def GatedMLP(g: GraphBuilder) -> Tensor:
    width, inner = g.dim("width", 4, 3, 8), g.dim("inner", 4, 2, 16)
    x = g.fed("x", [g.dim("batch", 2, 1), g.dim("tokens", 3, 1), width])
    if (projections := g.form("projections", "two", "one that is split", "one that is sliced")) == "two":
        gate, up = linear(g, "gate", x, width, inner, False), linear(g, "up", x, width, inner, False)
    elif projections == "one that is split":  # Phi-3
        gate, up = g.outputs_of(g.Split(linear(g, "both", x, width, 2 * inner, False), [inner] * 2, axis=-1, outputs=2))
    else:
        both = linear(g, "both", x, width, 2 * inner, False)
        gate, up = g.Slice(both, [0], [inner], [-1], [1]), g.Slice(both, [inner], [END], [-1], [1])
    activation = g.form("activation", "SiLU", "Gelu")
    activated = gate * g.Sigmoid(gate) if activation == "SiLU" else gelu_by_erf(g, gate)
    return linear(g, "down", activated * up, inner, width, False)


@pattern(fused_by="ort-transformers")
def BiasSplitGelu(g: GraphBuilder) -> Tensor:
    """The gated MLP of Stable Diffusion, whose `chunk` TorchScript turns into arithmetic on the shape."""
    width = 2 * g.dim("half", 4, 2, 3)
    x = g.fed("x", [g.dim("batch", 2, 1), g.dim("tokens", 3, 1), width]) + g.weight("bias", [width])
    half = (g.Gather(g.Shape(x), [-1], axis=0) + [1]) / [2]  # noqa: RUF005 (an Add node)
    middle = half * [1]
    return g.Slice(x, [0], middle, [-1]) * gelu_by_erf(g, g.Slice(x, middle, half * [2], [-1]))
