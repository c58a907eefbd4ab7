"""The indexers, one token at a time."""

import numpy as np

from tests.compositions import composition, contrib, ort


class Stream:
    """One sequence. `weights` are those of the query's and the key's norm."""

    def __init__(self, weights, cos, sin, b, attributes):
        self.weights, self.attributes = weights, attributes
        self.cos, self.sin = (table[b] if table.ndim == 3 else table for table in (cos, sin))
        self.qsa, self.ratio = attributes["policy_mode"] == "qsa", attributes["compress_ratio"]
        self.size = len(weights[0])

    def embed(self, x, weight, position):
        x = ort.SimplifiedLayerNormalization(x, weight, epsilon=self.attributes.get("epsilon", 1e-6))
        width = self.cos.shape[1]
        if self.qsa:
            turned = np.concatenate([ort.Neg(x[:, width // 2 : width]), x[:, : width // 2]], axis=1)
            x[:, :width] = ort.Add(ort.Mul(x[:, :width], self.cos[position]), ort.Mul(turned, self.sin[position]))
        else:
            tail = x[None, :, None, -2 * width :]
            turned = contrib.RotaryEmbedding(tail, np.array([position], np.int64), self.cos, self.sin, interleaved=1)
            x[:, -2 * width :] = turned[0, :, 0]
        return x

    def block(self, keys, position):
        return self.embed(ort.ReduceMean(np.array(keys), np.array([0])), self.weights[1], position)[0]

    def window(self, keys, gates, bias, entry):
        """The last window of `keys`, with the one before it if there is one."""
        keys, gates = np.array(keys), ort.Add(np.array(gates), np.tile(bias, (len(gates) // self.ratio, 1)))
        keys, gates = (
            np.concatenate([x[: -self.ratio, : self.size], x[-self.ratio :, self.size :]]) for x in (keys, gates)
        )
        pooled = ort.ReduceSum(ort.Mul(ort.Softmax(gates, axis=0), keys), np.array([0]))
        return self.embed(pooled, self.weights[1], entry * self.ratio)[0]

    def push(self, entries, keys, gates, key, gate, bias):
        """Take one token into the lists. Returns whether it closed an entry."""
        keys.append(key)
        gates.append(gate)
        if len(keys) % self.ratio:
            return False
        if self.qsa:
            entries.append(self.block(keys, len(entries) * self.ratio))
            keys.clear()
        else:
            entries.append(self.window(keys, gates, bias, len(entries)))
            del keys[: -self.ratio], gates[: -self.ratio]
        return True

    def select(self, query, position, entries, tokens, head_weights, width):
        best, complete = [], len(tokens) // self.ratio
        if complete:
            q = self.embed(query.reshape(-1, self.size), self.weights[0], position)
            scores = ort.Relu(ort.MatMul(q, np.array(entries[:complete]).T))
            scores = ort.Mul(scores, self.attributes.get("scale", self.size**-0.5))
            if head_weights is not None:
                scale = self.attributes.get("head_weight_scale", len(q) ** -0.5)
                scores = ort.Mul(scores, ort.Mul(head_weights, scale)[:, None])
            most = self.attributes.get("index_topk") or self.attributes["token_budget"] // self.ratio
            best = list(
                ort.TopK(ort.ReduceSum(scores, np.array([0])), np.array([min(most, complete)]), outputs=2)[1][0]
            )
        if self.qsa:
            best = [tokens[j * self.ratio + n] for j in best for n in range(self.ratio)] + tokens[
                complete * self.ratio :
            ]
        return best + [-1] * (width - len(best))


def width_of(attributes):
    natural = attributes.get("index_topk") or attributes["token_budget"] + attributes["compress_ratio"] - 1
    return attributes.get("max_output_entries") or natural


def overwritten(buffer, rows):
    return np.concatenate([np.reshape(rows, (-1, buffer.shape[1])), buffer[len(rows) :]])


@composition
def SparseAttentionIndexer(*inputs, **attributes):
    (query, key), weights, (cos, sin, mask, past_key, gate, bias) = inputs[:2], inputs[2:4], inputs[4:10]
    head_weights, position_ids, past_length, buffer = inputs[10:]
    if key is None:
        query, key = np.split(query, [-len(weights[0])], axis=-1)
    selected, presents, buffers, width = [], [], [], width_of(attributes)
    for b, past in enumerate(past_key):
        stream, cache = (
            Stream(weights, cos, sin, b, attributes),
            list(past[: None if past_length is None else past_length[0]]),
        )
        pending = [] if stream.qsa else [list(plane) for plane in buffer[:, b]]
        blocks = {}
        for s in range(query.shape[1]):
            if stream.qsa:
                cache.append(key[b, s])
                tokens = [t for t in range(len(cache)) if mask is None or mask[b, t]]
                for j in range(len(blocks), len(tokens) // stream.ratio):
                    members = tokens[j * stream.ratio :][: stream.ratio]
                    blocks[j] = stream.block([cache[t] for t in members], members[0])
                selected.append(stream.select(query[b, s], len(cache) - 1, [*blocks.values()], tokens, None, width))
            else:
                stream.push(cache, *pending, key[b, s], gate[b, s], bias)
                at = position_ids[b, s]
                selected.append(stream.select(query[b, s], at, cache, range(at + 1), head_weights[b, s], width))
        presents.append(overwritten(past, cache))
        buffers.append(pending)
    return np.reshape(selected, (*query.shape[:2], width)), np.array(presents), np.array(buffers).swapaxes(0, 1)


@composition
def PackedSparseAttentionIndexer(*inputs, **attributes):
    (query, key), weights, (cos, sin, offsets, past, gate, bias) = inputs[:2], inputs[2:4], inputs[4:10]
    head_weights, position_ids, *state, lengths, captures, active, mode = inputs[10:19]
    if mode is not None and mode[0]:
        raise NotImplementedError("a reuse computes no selection")
    if key is None:
        query, key = np.split(query, [-len(weights[0])], axis=-1)
    state, lengths, width = [x.copy() for x in state if x is not None], lengths.copy(), width_of(attributes)
    selected, status = np.full((len(query), width), -1), np.zeros(len(past))
    updates = np.zeros((len(past), attributes.get("state_update_capacity", 0), len(weights[0])), np.float32)
    for b in range(len(past)):
        stream = Stream(weights, cos, sin, b, attributes)
        entries, keys, gates = (
            list(state[0][b, : lengths[b, 0]]),
            *(list(state[n][b, : lengths[b, 1]]) for n in (1, -1)),
        )
        for n, t in enumerate(range(offsets[b], offsets[b + 1])):
            closed = stream.push(entries, keys, gates, key[t], None if stream.qsa else gate[t], bias)
            if n < updates.shape[1] and n < captures[b] and (active is None or active[0]):
                updates[b, n] = entries[-1] if closed else key[t]
            at, of_heads = (past[b] + n, None) if stream.qsa else (position_ids[t], head_weights[t])
            selected[t] = stream.select(query[t], at, entries, list(range(at + 1)), of_heads, width)
        if len(entries) > attributes["state_capacity"]:
            selected[offsets[b] : offsets[b + 1]], updates[b], status[b] = -1, 0, 2
            continue
        lengths[b] = len(entries), len(keys)
        for buffer, rows in zip(state, (entries, keys, gates)):
            buffer[b] = overwritten(buffer[b], rows)
    counts = np.count_nonzero(selected >= 0, axis=1)
    return selected, counts, state[0], state[1], state[-1], lengths, updates, np.zeros(len(query)), status


@composition
def PackedSparseAttentionIndexerMerge(base, counts, rows, starts, ends, more, more_counts, *, max_output_entries, **_):
    merged, status = np.full((len(rows), max_output_entries), -1), np.zeros(len(rows))
    for n, row in enumerate(rows):
        if row not in range(len(base)) or (more is None and not 0 <= starts[n] <= ends[n]):
            status[n] = 1
            continue
        added = ort.Range(starts[n], ends[n], np.int32(1)) if more is None else more[n, : more_counts[n]]
        union = np.concatenate([base[row, : counts[row]], added]).astype(np.int64)
        union = ort.Unique(union, sorted=0) if len(union) else union
        if len(union) > max_output_entries:
            status[n] = 2
        else:
            merged[n, : len(union)] = union
    return merged, np.count_nonzero(merged >= 0, axis=1), status
