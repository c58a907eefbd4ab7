"""What stays of a runtime's message, and whether it states a limit."""

import re

import pytest

from backends.worker import describe
from conformance.check.messages import gist, pattern_for, states_a_limit
from generators.choices import Recipe
from generators.drawing import draw_cases
from generators.recipes import build
from reports.terminal import _clipped_message

GELU, ATTENTION = (build(Recipe(op, 0, {}))[1] for op in ("BiasGelu", "Attention"))

ALIKE = [
    (
        "input A has mismatch on dim=0. Expected 2, received 3.",
        "input input has mismatch on dim=1. Expected 7, received 1.",
    ),
    ("node 'node' (BiasGelu): bad stride for float16[2,3]", "node 'node' (Attention): bad stride for f32[1, 4, 8]"),
    ("cannot fold A_1 in (3,) at 0x7f3a", "cannot fold weights_0 in (2, 3, 4) at 0x55d0"),
    ("cannot fold () of B", "cannot fold (1, 2) of bias"),
    ("no plan for [1 x 2 x 3] / CV_8SC1", "no plan for [<scalar>] / CV_32F"),
    ("cc failed on /tmp/tmpab_c/k.c", "cc failed on /tmp/tmpxyzq/k.c"),
    ("fact { dim: [Dim { value: Some(1) }] } is lost", "fact { dim: [] } is lost"),
    ("Translating #2 Erf Caused by: no room left", "Analysing #7 ConvHir Caused by: no room left"),
]
APART = [
    ("got an unexpected keyword argument 'scale'", "got an unexpected keyword argument 'interleaved'"),
    ('{"code": 3, "why": "the mask is too short"}', '{"code": 3, "why": "the heads do not divide"}'),
    ("AssertionError (in pad of onnx.py)", "AssertionError (in gather of onnx.py)"),
    ("x Caused by: 0: rule a.rank == 1 1: cannot unify", "x Caused by: 0: rule a.shape == 1 1: cannot unify"),
]


@pytest.mark.parametrize(("first", "second"), ALIKE)
def test_names_types_and_shapes_do_not_part_messages(first, second):
    assert gist(first, GELU) == gist(second, ATTENTION)
    pattern = pattern_for(gist(first, GELU))
    assert re.search(pattern, first) and re.search(pattern, second)
    assert not re.search(pattern, "something else went wrong")


def test_a_message_has_one_gist_whichever_inputs_the_case_has():
    cases = [case for _, case in draw_cases("SkipLayerNormalization", 0, 20)]
    assert len({tuple(given is None for given in case.inputs) for case in cases}) > 1
    assert len({gist("only supports required beta and bias", case) for case in cases}) == 1


def with_a_dump(said, inputs, rank):
    tensors = ", ".join([f"A: tensor[dtype=float, shape={(12,) * rank}, params={(None,) * rank}]"] * inputs)
    return f"{said} (while lowering name=node, inputs=[{tensors}], outputs=[{tensors}])"


def in_prose(said, digits, rank):
    return (
        f"{said} at {'7' * digits} for {[12] * rank} " + "so this is not what we could take here " * 20 + "7" * digits
    )


@pytest.mark.parametrize("worded", [with_a_dump, in_prose])
def test_the_place_where_a_long_message_is_cut_does_not_part_it(worded):
    def messages(said):
        return [describe(RuntimeError(worded(said, count, rank))) for count in range(1, 9) for rank in range(1, 6)]

    of_strides, of_pads = messages("bad strides"), messages("bad pads")
    assert sum("..." in message for message in of_strides) > 20
    (one,), (other,) = ({gist(message, GELU) for message in some} for some in (of_strides, of_pads))
    assert one != other
    assert all(re.search(pattern_for(one), message) for message in of_strides)


def test_a_line_keeps_the_words_of_a_message_and_not_its_dump():
    assert _clipped_message(with_a_dump("it must have three inputs", 3, 4), 60).startswith("it must have three inputs")


def test_a_long_message_loses_its_place_before_its_words():
    said, place = "the mask must be of rank 2 (or 3)", " (in tvm::Type Infer(const Call&) of mask.cc)"
    assert _clipped_message(said + place, 100) == said + place
    assert _clipped_message(said + place, 40) == said
    assert _clipped_message(said + place, 29) == "...must be of rank 2 (or 3)"


@pytest.mark.parametrize(("first", "second"), APART)
def test_other_words_do(first, second):
    assert gist(first, GELU) != gist(second, GELU)


@pytest.mark.parametrize(
    "message",
    [
        "expected 7..=14 inputs",
        "Wrong input number. Rules expect 3, node has 2.",
        "scales must be a constant",
        "Expect padding to be constant",
        "only the last axis can be the quantized one, got 2",
        "bits must be 4, got 8",
        "a 3D input requires num_heads",
        "Unknown DatumType Bfloat16",
        "No conversion for op Attention",
        "KeyError: 'Attention'",
    ],
)
def test_an_error_at_load_can_state_a_limit(message):
    assert states_a_limit(message, "load", "Attention")
    assert states_a_limit(message, "run", "Attention") == message.startswith("KeyError")


@pytest.mark.parametrize(
    "message",
    [
        "Output mismatch after rewiring expansion for output #0: expected 3,1,2,14,F32 got 3,7,2,14,F32",
        "IndexError: list index out of range",
        "KeyError: 'num_heads'",
        "Internal error: unsupported state",
        "unsupported element type 1543",
        "TypeError: '<' not supported between instances of 'list' and 'int'",
        "clang: command not found",
    ],
)
def test_a_bug_states_none(message):
    assert not states_a_limit(message, "load", "Attention")
