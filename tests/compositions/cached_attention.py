"""Each query is sent through GroupQueryAttention as a sequence of its own, with the keys that it may see."""

import numpy as np

from tests.compositions import composition, contrib, ort


def split(query, key, value, attributes):
    """Each as (tokens, heads, size)."""
    heads, kv = attributes["num_heads"], attributes["kv_num_heads"]
    query = query.reshape(-1, query.shape[-1])
    if key is None:
        return np.split(query.reshape(len(query), heads + 2 * kv, -1), [heads, heads + kv], axis=1)
    value = key if value is None else value
    return [x.reshape(len(query), count, -1) for x, count in ((query, heads), (key, kv), (value, kv))]


def embedded(x, weight, cos, sin, positions, attributes):
    if weight is not None:
        x = ort.SimplifiedLayerNormalization(x, weight, epsilon=attributes.get("qk_norm_epsilon", 1e-6))
    if not attributes.get("do_rotary"):
        return x
    offset = attributes.get("rotary_offset", 0)
    turned = contrib.RotaryEmbedding(
        x[:, :, None, offset:],
        np.array(positions, np.int64).reshape(-1, 1),
        cos,
        sin,
        num_heads=x.shape[1],
        rotary_embedding_dim=2 * cos.shape[1],
        interleaved=attributes.get("rotary_interleaved", 0),
    )
    return np.concatenate([x[..., :offset], turned[:, :, 0]], axis=-1)


def encoded(rows, scale, cache):
    """(tokens, heads, size) as the cache stores it."""
    if scale is None:
        return rows
    if cache.dtype.kind == "f":
        raise NotImplementedError("float8")
    codes = ort.QuantizeLinear(ort.Div(rows, scale.reshape(-1, min(scale.size, rows.shape[-1]))), 1.0, np.int8(0))
    if cache.dtype == np.int8:
        return codes
    nibbles = ort.Add(ort.Clip(codes.astype(np.int32), np.int32(-8), np.int32(7)), np.int32(8)).astype(np.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def decoded(rows, scale):
    if scale is None:
        return rows
    zero = np.int8(0)
    if rows.dtype == np.uint8:
        rows, zero = np.stack([rows & 15, rows >> 4], axis=-1).reshape(*rows.shape[:-1], -1), np.uint8(8)
    return ort.Mul(ort.DequantizeLinear(rows, 1.0, zero), scale.reshape(-1, min(scale.size, rows.shape[-1])))


def attend(q, k, v, head_sink, attributes):
    """One query, (heads, size), to all of (keys, heads, size)."""
    if q.shape[-1] % 8:
        raise NotImplementedError("GroupQueryAttention refuses this head size")
    if not len(k):
        return np.zeros_like(q)
    past = [x[None, :-1].swapaxes(1, 2) for x in (k, v)]
    output, _, _ = contrib.GroupQueryAttention(
        *(x.reshape(1, 1, -1) for x in (q, k[-1], v[-1])),
        *past,
        np.array([len(k) - 1], np.int32),
        np.int32(len(k)),
        *[None] * 4,
        head_sink,
        outputs=3,
        **{name: attributes[name] for name in attributes.keys() & {"num_heads", "scale", "softcap", "smooth_softmax"}},
        kv_num_heads=k.shape[1],
    )
    return output.reshape(q.shape)


def window_of(position, length, attributes):
    window = attributes.get("local_window_size", -1)
    first = max(position + 1 - window, 0) if window > 0 else 0
    return list(range(first, position + 1 if attributes.get("is_causal", 1) else length))


def paged_step(qkv, caches, offsets, past, table, slots, cos, sin, norms, scales, attributes):
    """Writes the caches. Yields each token's query, request, position and request length, and a reader of pages."""
    tokens = [(b, past[b] + n) for b, count in enumerate(np.diff(offsets)) for n in range(count)]
    q, k, v = split(*qkv, attributes)
    q, k = (embedded(x, norm, cos, sin, [at for _, at in tokens], attributes) for x, norm in zip((q, k), norms))
    size, pools = caches[0].shape[1], []
    for cache, new, scale in zip(caches, (k, v), scales):
        for n, ((b, at), row) in enumerate(zip(tokens, encoded(new, scale, cache))):
            slot = table[b, at // size] * size + at % size if slots is None else slots[n]
            if slot >= 0:
                cache[slot // size, slot % size] = row
        pools.append(decoded(cache, scale))
    for query, (b, at) in zip(q, tokens):

        def read(positions, b=b):
            mapped = np.array([p for p in positions if table[b, p // size] >= 0], int)
            return [pool[table[b, mapped // size], mapped % size] for pool in pools]

        yield query, b, at, past[b] + offsets[b + 1] - offsets[b], read


@composition
def PagedAttention(*inputs, **attributes):
    qkv, caches, (offsets, past, table, cos, sin, slots, sink) = inputs[:3], inputs[3:5], inputs[5:12]
    if attributes.get("k_cache_dtype") == "float4e2m1":
        raise NotImplementedError("float4")
    caches = [cache.copy() for cache in caches if cache is not None]
    rows = []
    for q, _, at, length, read in paged_step(
        qkv, caches, offsets, past, table, slots, cos, sin, inputs[12:14], inputs[14:16], attributes
    ):
        seen = read(window_of(at, length, attributes))
        rows.append(attend(q, seen[0], seen[-1], sink, attributes)[:, : attributes.get("v_head_size") or None].ravel())
    return np.array(rows), *caches


@composition
def SparsePagedAttention(*inputs, **attributes):
    qkv, caches, (offsets, past, table, slots, indices, counts) = inputs[:3], inputs[3:5], inputs[5:11]
    extra_key, extra_value, _, cos, sin, sink = inputs[11:17]
    caches, rows = [cache.copy() for cache in caches], []
    step = paged_step(qkv, caches, offsets, past, table, slots, cos, sin, inputs[17:19], inputs[19:21], attributes)
    for (q, b, at, length, read), row, count in zip(step, indices, counts):
        local = window_of(at, length, attributes) if attributes.get("attention_mode") == "local_plus_selected" else []
        if attributes.get("selected_kv_source") == "auxiliary":
            extras = extra_key, extra_key if attributes.get("auxiliary_kv_shared") else extra_value
            k, v = (
                np.concatenate([main, np.broadcast_to(extra[b, row[:count]], (count, *main.shape[1:]))])
                for main, extra in zip(read(local), extras)
            )
        else:
            k, v = read(local + [p for p in row[:count] if p <= at or not attributes.get("is_causal", 1)])
        rows.append(attend(q, k, v, sink, attributes).ravel())
    return np.array(rows), *caches


@composition
def DynamicSparseAttention(*inputs, **attributes):
    qkv, pasts, (extra_key, extra_value, indices, counts, seqlens_k, total) = inputs[:3], inputs[3:5], inputs[5:11]
    (cos, sin, position_ids), norms, sink, scales = inputs[11:14], inputs[14:16], inputs[16], inputs[18:20]
    batch, sequence, _ = qkv[0].shape
    tokens = [(b, seqlens_k[b] + 1 - sequence + s) for b in range(batch) for s in range(sequence)]
    positions = [at for _, at in tokens] if position_ids is None else position_ids
    q, k, v = split(*qkv, attributes)
    q, k = (embedded(x, norm, cos, sin, positions, attributes) for x, norm in zip((q, k), norms))
    presents, pools = [], []
    for past, new, scale in zip(pasts, (k, v), scales):
        cache = np.zeros((batch, k.shape[1], total.item(), k.shape[2]), np.float32) if past is None else past.copy()
        for (b, at), row in zip(tokens, encoded(new, scale, cache)):
            cache[b, :, at] = row
        presents.append(cache)
        pools.append(decoded(cache.swapaxes(1, 2), scale))
    rows = []
    for query, (b, at), row, count in zip(q, tokens, indices, counts):
        if attributes.get("attention_mode") == "local_plus_selected":
            extras = extra_key, extra_key if attributes.get("auxiliary_kv_shared") else extra_value
            local = window_of(at, None, attributes)
            seen = [np.concatenate([pool[b, local], extra[b, :, row[:count]]]) for pool, extra in zip(pools, extras)]
        else:
            seen = [pool[b, row[:count]] for pool in pools]
        # GroupQueryAttention would take a scale of 0 for the default.
        rows.append(attend(np.zeros_like(query) if attributes.get("scale") == 0 else query, *seen, sink, attributes))
    return np.array(rows).reshape(batch, sequence, -1), *presents, np.zeros(1)
