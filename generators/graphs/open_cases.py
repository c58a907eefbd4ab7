"""Nodes whose shapes are valid, but which may have no one right answer. A mutation that makes one is passed over."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from generators.graphs.validity import Known, Rules

_LARGEST_INT32 = 2**31 - 1


def rules_for_one_answer(op: str, opset: int, stated: Mapping[str, Any], inputs: Sequence[Known | None]) -> Rules:
    x, second, third, _, fifth = (*inputs, *[None] * 5)[:5]
    assert x
    if op in ("Div", "Gather") and second and second.dtype.kind in "iu":
        yield second.value is not None, "a divisor or an index that is computed could be out of range"
    if op in ("Squeeze", "Unsqueeze", "Flatten") and opset < 11:
        yield np.min(stated.get("axes", stated.get("axis", 0))) >= 0, "before opset 11, axes count only from the front"
    if op.endswith("Pool") or op.startswith("Conv"):
        yield all(all(one.shape[2:]) for one in (x, second) if one), "an image or a filter needs pixels"
    if op.endswith("Pool"):
        yield all(x.shape[1:2]), "a pool needs a channel"
    if op == "Clip" and opset < 11:
        yield stated.get("min", -np.inf) <= stated.get("max", np.inf), "this version does not say which limit wins"
    if op == "Resize":
        yield all(x.shape), "there is nothing to interpolate in an empty tensor"
        is_nearest = stated.get("mode", "nearest") == "nearest"
        yield not (is_nearest and stated.get("antialias")), "the spec describes `antialias` only for interpolation"
        is_cropped = stated.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        yield not is_cropped or (second and not third), "a crop needs its region, and runtimes agree only on `sizes`"
    if op == "Pad" and stated.get("mode", "constant") != "constant":
        yield all(x.shape), "an empty tensor has no values to repeat"
    if op in ("ArgMax", "ArgMin", "TopK"):
        yield x.shape[stated.get("axis", -1 if op == "TopK" else 0)], "an empty axis has no largest element"
    if op == "Cast":
        yield x.dtype != object, "labels are no numbers"
    if op == "Slice" and third and fifth and third.value is not None and fifth.value is not None:
        is_unclear = (fifth.value < 0) & (third.value >= _LARGEST_INT32)
        yield not is_unclear.any(), "runtimes differ on a Slice that goes backwards to the largest integer"
    if op == "LabelEncoder" and opset < 20:
        keys = next(one for name, one in stated.items() if name.startswith("keys_"))
        yield len(set(keys)) == len(keys), "this version does not say which of two equal keys counts"
