import numpy as np

from tests.compositions import composition, ort


@composition
def SpeculativePrefixCommit(next_tokens, input_ids, status, ctl, ctx_commit, prefixes, ptrs, *, head_rows=8):
    """For the whole batch at once. It takes any ring but a null or empty one for valid."""
    predictions, zero, one = np.atleast_2d(next_tokens), np.int64(0), np.int64(1)
    batch, rows = predictions.shape
    pending, length, _, muted, sequence, flags, count, cached = ctl[:, :8].T

    def flag(condition, bit):
        return ort.Where(condition, np.int64(bit), zero)

    bad_state = ort.Or(ort.Less(ort.Min(length, cached), zero), np.bool_(rows != head_rows))
    bad_ring = ort.Or(ort.Less(sequence, zero), ort.Less(ort.ReduceMin(ptrs), one))
    errors = ort.Where(ort.Equal(muted, zero), ort.Add(flag(bad_state, 4), flag(bad_ring, 16)), zero)
    muted = ort.Where(ort.Greater(errors, zero), one, muted)
    commits = ort.Equal(muted, zero)

    wrong = ort.Where(ort.Equal(predictions[:, :-1], input_ids[:, 1:rows]), zero, one)
    accepted = ort.ArgMax(np.pad(wrong, [(0, 0), (0, 1)], constant_values=1), axis=1, keepdims=0)
    accepted, requests = ort.Where(commits, accepted, zero), np.arange(batch)
    grown = ort.Where(commits, ort.Add(accepted, one), zero)
    bad_status = ort.And(commits, ort.Greater(ort.ReduceMax(ort.Abs(status)), np.int32(0)))
    updated = ctl.copy()
    updated[:, 0] = ort.Where(commits, predictions[requests, accepted], pending)
    updated[:, 1], updated[:, 7], updated[:, 3] = ort.Add(length, grown), ort.Add(cached, grown), muted
    updated[:, 4] = ort.Add(sequence, flag(commits, 1))
    updated[:, 5] = ort.BitwiseOr(flags, ort.Add(errors, flag(bad_status, 2)))
    updated[:, 6] = ort.Where(commits, accepted, count)
    context = ort.Where(commits[:, None], prefixes.reshape(batch, -1, 2)[requests, accepted], ctx_commit)
    return ort.Where(commits, cached, zero), updated, context
