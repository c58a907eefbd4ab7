"""Attention ops without a CPU kernel, from MatMul and the CPU kernels of their relatives."""

from itertools import pairwise

import numpy as np

from tests.compositions import composition, contrib, ort


def project(x, weight, bias):
    return ort.Add(ort.MatMul(x, weight), bias)


@composition
def RemovePadding(input, counts):
    is_token = ort.Less(np.arange(input.shape[1], dtype=np.int32), counts[:, None]).ravel()
    positions = np.arange(is_token.size, dtype=np.int32)
    offsets = ort.Concat(ort.Compress(positions, is_token), ort.Compress(positions, ort.Not(is_token)), axis=0)
    cumulated = ort.CumSum(np.insert(counts, 0, 0), np.int32(0))
    tokens = ort.Compress(input.reshape(is_token.size, -1), is_token, axis=0)
    return tokens, offsets.reshape(input.shape[:2]), cumulated, ort.ReduceMax(counts)


@composition
def RestorePadding(input, token_offset):
    rows = np.zeros((token_offset.size, input.shape[1]), np.float32)
    places = token_offset.reshape(-1, 1)[: len(input)].astype(np.int64)
    return ort.ScatterND(rows, places, input).reshape(*token_offset.shape, -1)


def each_sequence(cumulative, attention_bias):
    """The tokens of each sequence, and its own corner of the bias."""
    for number, (start, end) in enumerate(pairwise(cumulative)):
        if (length := end - start) and attention_bias is None:
            yield slice(start, end), None
        elif length:
            yield slice(start, end), attention_bias[None, number % len(attention_bias), :, :length, :length]


@composition
def PackedAttention(input, weights, bias, token_offset, cumulative, attention_bias, **attributes):
    return np.concatenate(
        [
            contrib.Attention(input[None, tokens], weights, bias, None, None, corner, **attributes)[0]
            for tokens, corner in each_sequence(cumulative, attention_bias)
        ]
    )


@composition
def PackedMultiHeadAttention(query, key, value, bias, token_offset, cumulative, attention_bias, **attributes):
    qkv = [query[:, :, part].reshape(len(query), -1) for part in range(3)] if key is None else (query, key, value)
    return np.concatenate(
        [
            contrib.MultiHeadAttention(*(x[None, tokens] for x in qkv), bias, None, corner, **attributes)[0]
            for tokens, corner in each_sequence(cumulative, attention_bias)
        ]
    )


@composition
def DecoderAttention(query, key, q_weight, kv_weight, bias, mask, key_cache, value_cache, *flags, **attributes):
    static_kv, use_past, has_layer_state, has_mask = (flag.item() for flag in flags)
    hidden = query.shape[-1]
    q = project(query.swapaxes(0, 1), q_weight, bias[:hidden])
    k, v = np.split(project((key if static_kv else query).swapaxes(0, 1), kv_weight, bias[hidden:]), 2, -1)
    kept = (~mask).astype(np.int32) if has_mask else None
    cached = use_past and has_layer_state
    if cached and static_kv:
        output = contrib.MultiHeadAttention(q, key_cache, value_cache, None, kept, **attributes)
        return output.swapaxes(0, 1), key_cache, value_cache
    past = (key_cache, value_cache) if cached else ()
    output, *present = contrib.MultiHeadAttention(q, k, v, None, kept, None, *past, outputs=3, **attributes)
    return output.swapaxes(0, 1), *present


def neox(x, position, heads):
    size = x.shape[-1] // heads
    exponents = ort.Div(np.arange(0, size, 2, dtype=np.float32), float(size))
    angles = ort.Div(float(position), ort.Pow(10000.0, exponents))[None]
    return contrib.RotaryEmbedding(x, np.zeros((len(x), 1), np.int64), ort.Cos(angles), ort.Sin(angles))


@composition
def DecoderMaskedSelfAttention(input, weights, bias, mask, past, attention_bias, length, width, beams, **attributes):
    shared, length = attributes.pop("past_present_share_buffer", 0), length.item()
    _, batch, heads, rows, size = past.shape
    q, k, v = np.split(project(input, weights, bias), 3, -1)
    if attributes.pop("do_rotary", 0):
        q, k = neox(q, length, heads), neox(k, length, heads)
    keys, values = past.copy()
    if all(np.array_equal(x.astype(np.float16), x) for x in (input, weights, bias, past)):
        raise NotImplementedError("the width of a stripe depends on the dtype before widening")
    stripe = 4
    if shared:
        stripes = keys.reshape(batch, heads, size // stripe, rows, stripe)
        keys = stripes.swapaxes(2, 3).reshape(keys.shape)
    earlier = [cache[:, :, :length].copy() for cache in (keys, values)]
    for prompt, beam, token in np.ndindex(*beams.shape[:2], length) if beams is not None else ():
        first = prompt * beams.shape[1]
        for seen, cache in zip(earlier, (keys, values)):
            seen[first + beam, :, token] = cache[first + beams[prompt, beam, token], :, token]
    output, *grown = contrib.MultiHeadAttention(q, k, v, None, mask, attention_bias, *earlier, outputs=3, **attributes)
    if not shared:
        return output, np.stack(grown)
    stripes[:, :, :, length] = grown[0][:, :, -1].reshape(batch, heads, -1, stripe)
    values[:, :, length] = grown[1][:, :, -1]
    return output, np.stack([stripes.reshape(values.shape), values])


def longformer(qkv, global_qkv, mask, flags, num_heads, window):
    """Token by token, each against just the keys that it sees."""
    output = np.zeros((*mask.shape, qkv.shape[-1] // 3), np.float32)
    for b, tokens in enumerate(mask == 0):
        sees = np.zeros((len(tokens), len(tokens)), np.int32)
        for row in range(len(tokens)):
            sees[row, max(row - window, 0) : row + window + 1] = 1
        sees[:, flags[b] == 1] = 1
        local, everywhere = (
            contrib.MultiHeadAttention(*np.split(x[b, None], 3, -1), None, seen[None] * tokens, num_heads=num_heads)[0]
            for x, seen in ((qkv, sees), (global_qkv, np.ones_like(sees)))
        )
        output[b] = np.where(flags[b, :, None] == 1, everywhere, local)
    return output


@composition
def LongformerAttention(input, weight, bias, mask, global_weight, global_bias, flags, **attributes):
    return longformer(
        project(input, weight, bias), project(input, global_weight, global_bias), mask, flags, **attributes
    )


@composition
def RelativePositionBias(table, query_length, key_length, max_distance, is_bidirectional=0):
    count, heads = table.shape
    if not query_length.item():
        raise NotImplementedError
    relative = ort.Sub(np.arange(key_length.item()), np.arange(query_length.item())[:, None])
    per_side = count // 2 if is_bidirectional else count
    distance = ort.Abs(relative) if is_bidirectional else ort.Neg(ort.Min(relative, np.int64(0)))
    near = per_side // 2
    ratio = ort.Div(ort.Max(distance, np.int64(near)).astype(np.float32), float(near))
    share = ort.Div(ort.Log(ratio), ort.Log(max_distance / near))
    far = ort.Add(ort.Cast(ort.Mul(share, float(per_side - near)), to=7), np.int64(near))
    buckets = ort.Where(distance < near, distance, ort.Min(far, np.int64(per_side - 1)))
    if is_bidirectional:
        buckets = ort.Where(relative > 0, ort.Add(buckets, np.int64(per_side)), buckets)
    return ort.Gather(table.reshape(heads, count), buckets, axis=1)[None]


@composition
def GatedRelativePositionBias(query, query_bias, rel_pos, weight, bias, eco_a, token_offset, num_heads):
    if token_offset is not None:
        query = RestorePadding(query, token_offset)
    queries = ort.Add(query, query_bias).reshape(*query.shape[:2], num_heads, -1).swapaxes(1, 2)
    gates = project(queries, weight, bias).reshape(*queries.shape[:3], 2, -1)
    gate_u, gate_r = np.split(ort.Sigmoid(ort.ReduceSum(gates, np.array([-1]), keepdims=0)), 2, -1)
    return ort.Mul(ort.Add(ort.Mul(gate_u, ort.Sub(ort.Mul(gate_r, eco_a), 1.0)), 2.0), rel_pos)
