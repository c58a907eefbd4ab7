"""The input sets of a user's model: those that are given, and those that are made up."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from conformance.model_file import symbolic_axes
from conformance.models import inputs as inputs_module
from conformance.models.inputs import input_sets, other_inputs
from generators.errors import InputError

ADD = "g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"
DECODER = """g (int64[batch_size, sequence_length] input_ids, int64[batch_size, total_sequence_length] attention_mask,
    int64[batch_size, sequence_length] position_ids, float[batch_size, 3, past_sequence_length, 8] past_key,
    int32[batch_size] seqlens_k, int32 total_length) => (float y) { y = Gather(table, input_ids) }"""


def graph_of(text, **tables):
    graph = onnx.parser.parse_graph(text)
    for name, rows in ({"table": 50} | tables).items():
        graph.initializer.append(numpy_helper.from_array(np.zeros((rows, 4), np.float32), name))
    return graph


def values_of(text, *given, **dims):
    return [one.values for one in input_sets(graph_of(text), given, dims, 0)]


def save_data_set(folder, *values, names=("", "", "")):
    folder.mkdir(parents=True)
    for n, (value, name) in enumerate(zip(values, names)):
        onnx.save_tensor(numpy_helper.from_array(np.float32([value]), name), folder / f"input_{n}.pb")


@pytest.mark.parametrize("past", [0, 5])
def test_made_up_inputs_of_a_decoder(past):
    dims = {"past_sequence_length": past} if past else {}
    first, second = values_of(DECODER, sequence_length=4, **dims)
    assert first["input_ids"].shape == (1, 4)
    assert first["input_ids"].max() < 50
    assert first["attention_mask"].tolist() == [[1] * (past + 4)]
    assert first["position_ids"].tolist() == [list(range(past, past + 4))]
    assert first["past_key"].shape == (1, 3, past, 8)
    assert (first["seqlens_k"].tolist(), first["total_length"].tolist()) == ([past + 3], past + 4)
    assert second["attention_mask"].tolist() == [[1] * (past + 4), [1] * (past + 1) + [0] * 3]
    assert (second["seqlens_k"].tolist(), second["total_length"].tolist()) == ([past + 3, past], past + 4)


def test_made_up_sets_say_what_they_are():
    first, second = input_sets(graph_of(DECODER), [], {}, 0)
    assert (first.name, first.optional) == ("made-up inputs (batch_size=1, sequence_length=16)", False)
    assert (second.name, second.optional) == ("made-up inputs (batch_size=2, sequence_length=11, padded)", True)
    assert first.made_up == second.made_up == tuple(first.values)


def test_grouped_attention_tells_the_head_size_and_continues_one_unpadded_sequence():
    text = """g (float[batch, n, 96] qkv, float[batch, 1, past_length, dim] past_key, int32[batch] seqlens_k,
        int32 total_length) => (float y) {
        y = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            qkv, , , past_key, past_key, seqlens_k, total_length)
    }"""
    assert [one["past_key"].shape for one in values_of(text)] == [(1, 1, 0, 32), (2, 1, 0, 32)]
    assert [one["seqlens_k"].tolist() for one in values_of(text, past_length=5)] == [[20], [15]]


@pytest.mark.parametrize(("rows", "types"), [(1, {0}), (2, {0, 1})])
def test_a_static_row_is_padded_and_its_token_types_are_mixed(rows, types):
    text = """g (int64[1, 8] input_ids, int64[1, 8] attention_mask, int64[1, 8] token_type_ids) => (float y) {
        narrow = Cast<to = 6>(token_type_ids) y = Gather(types, narrow) }"""
    first, second = (one.values for one in input_sets(graph_of(text, types=rows), [], {}, 0))
    assert second["attention_mask"].tolist() == [[1] * 5 + [0] * 3]
    assert (set(first["token_type_ids"].flat), set(second["token_type_ids"].flat)) == ({0}, types)
    assert not np.array_equal(first["input_ids"], second["input_ids"])


@pytest.mark.parametrize(
    ("mask", "body", "kept", "padding"),
    [
        ("float[b, 1, s, s] mask", "y = Add(x, mask)", 0, -10_000),
        ("float[b, s] mask", "m = Unsqueeze(mask, axes) y = Add(x, m)", 0, -10_000),
        ("float[b, s] mask", "m = Sub(one, mask) y = Add(x, m)", 1, 0),
        ("bool[b, s, s] mask", "y = Where(mask, x, x)", True, False),
        ("bool[b, s] src_key_padding_mask", "y = Where(src_key_padding_mask, x, x)", False, True),
    ],
)
def test_a_mask_is_made_as_the_model_reads_it(mask, body, kept, padding):
    sets = values_of(f"g (float[b, s, 4] x, {mask}) => (float y) {{ {body} }}")
    first, second = (one[mask.split()[-1]] for one in sets)
    assert (first == kept).all() and (second[0] == kept).all()
    assert (second[1, ..., :7] == kept).all() and (second[1, ..., 7:] == padding).all()


def test_made_up_inputs_of_a_voice():
    text = "g (int64[b, phonemes] input, int64[b] input_lengths, float[3] scales) => (float y) { y = Neg(scales) }"
    first, second = values_of(text, phonemes=40)
    assert (first["input_lengths"].tolist(), second["input_lengths"].tolist()) == ([40], [40, 28])
    np.testing.assert_allclose(first["scales"], [0.667, 1, 0.8])
    assert values_of(text, {"input": [[1, 2, 3]]})[0]["input_lengths"].tolist() == [3]


def test_a_made_up_divisor_is_not_zero():
    sets = values_of("g (int64[999] a, int64[999] b) => (int64[999] y) { y = Div(a, b) }")
    assert [(one["a"].min(), one["b"].min()) for one in sets] == [(0, 1), (0, 1)]


@pytest.mark.parametrize("placeholder", ["?", "", "-1", "None"])
def test_axes_with_a_placeholder_for_a_name_are_unrelated(placeholder):
    graph = graph_of("g (float[a, 3, a, a] x) => (float[a] y) { y = Neg(x) }")
    for dim in (*graph.input[0].type.tensor_type.shape.dim, *graph.output[0].type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = placeholder
    assert [one.values["x"].shape for one in input_sets(graph, [], {"x[2]": 8}, 0)] == [(1, 3, 8, 32), (2, 3, 8, 96)]
    (given,) = input_sets(graph, [{"x": np.zeros((2, 3, 4, 6))}], {}, 0)
    shapes = [other["x"].shape for other in other_inputs(graph, given.values)]
    assert shapes == [(4, 3, 8, 12), (4, 3, 4, 6), (2, 3, 8, 6), (2, 3, 4, 12)]
    assert symbolic_axes(graph) == {"x": (0, 2, 3), "y": ()}


def test_a_mask_with_unnamed_axes_follows_the_ids():
    text = "g (int64[?, ?] input_ids, int64[?, ?] attention_mask) => (float y) { y = Gather(table, input_ids) }"
    assert values_of(text, {"input_ids": np.ones((3, 5), int)})[0]["attention_mask"].shape == (3, 5)


def test_given_inputs_set_the_sizes_of_the_rest(tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=np.array([[1, 2], [3, 4]], np.int32))
    (one,) = input_sets(graph_of(DECODER), [tmp_path / "in.npz"], {}, 0)
    assert (one.values["input_ids"].dtype, one.values["attention_mask"].shape) == (np.int64, (2, 2))
    assert (one.name, set(one.values) - set(one.made_up)) == (str(tmp_path / "in.npz"), {"input_ids"})


def test_a_given_mask_tells_the_lengths():
    (values,) = values_of(DECODER, {"input_ids": [[1]], "attention_mask": [[1] * 7]})
    assert (values["past_key"].shape, values["position_ids"].tolist()) == ((1, 3, 6, 8), [[6]])
    (values,) = values_of(DECODER, {"attention_mask": [[1, 1, 1], [1, 0, 0]], "input_ids": [[1] * 3] * 2})
    assert values["seqlens_k"].tolist() == [2, 0]


@pytest.mark.parametrize("names", [("b", "a"), ("", "")])
def test_a_data_set_is_read_by_name_or_else_by_position(names, tmp_path):
    save_data_set(tmp_path / "set", 0, 1, names=names)
    (values,) = values_of(ADD, tmp_path / "set")
    assert [values[name].item() for name in "ab"] == ([1, 0] if names[0] else [0, 1])


def test_every_set_is_read_in_natural_order(tmp_path):
    (tmp_path / "files").mkdir()
    for n in (10, 2, 1):
        save_data_set(tmp_path / f"case/test_data_set_{n}", n, 0)
        np.savez(tmp_path / f"files/sample{n}.npz", a=[100 + n])
    for stray in ("._sample1.npz", ".DS_Store", "notes.txt"):
        (tmp_path / "files" / stray).write_text("stray")
    sets = values_of(ADD, tmp_path / "case", {"a": [50]}, tmp_path / "files")
    assert [one["a"].item() for one in sets] == [1, 2, 10, 50, 101, 102, 110]


def test_a_model_without_inputs_has_one_empty_set(tmp_path):
    save_data_set(tmp_path / "test_data_set_0")
    text = "g () => (float y) { y = Neg(table) }"
    assert values_of(text, tmp_path) == values_of(text) == [{}]


def test_a_given_tensor_overrides_an_initializer_among_the_inputs(tmp_path):
    graph = graph_of("g (float[1] w, float[n] a) => (float y) <float[1] w = {5}> { y = Add(a, w) }")
    save_data_set(tmp_path / "test_data_set_0", 1)
    save_data_set(tmp_path / "test_data_set_1", 1, 2)
    plain, overriding = input_sets(graph, [tmp_path], {}, 0)
    assert (plain.values, overriding.values) == ({"a": 1}, {"a": 1, "w": 2})
    assert next(other_inputs(graph, overriding.values))["w"] == 2


def test_a_sparse_input_is_fed_dense():
    text = "g (sparse_tensor(float[n, 2]) a) => (float y) { y = Neg(a) }"
    assert [one["a"].shape for one in values_of(text) + values_of(text, {"a": np.eye(2)})] == [(1, 2), (2, 2), (2, 2)]


def test_bfloat16_comes_back_from_a_file(tmp_path):
    np.savez(tmp_path / "in.npz", a=np.array([1.5], ml_dtypes.bfloat16))
    assert values_of("g (bfloat16[1] a) => (float y) { y = Neg(a) }", tmp_path / "in.npz")[0]["a"] == 1.5


def test_axes_of_one_name_may_differ_unless_dim_sets_it():
    given = {"a": [1, 2, 3], "b": [1]}
    assert [value.shape for value in values_of(ADD, given)[0].values()] == [(3,), (1,)]
    with pytest.raises(InputError, match=r"'b' has shape \[1\], but --dim sets n=3"):
        values_of(ADD, given, n=3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"c": [1]}, "has no input 'c'"),
        ({"a": [[1]]}, r"has shape \[1, 1\]"),
        ({"a": ["text"]}, "is string, but the model takes float32"),
        ({"a": [1e300]}, "cannot hold its values"),
    ],
)
def test_an_error_names_the_file_at_fault(arrays, message, tmp_path):
    np.savez(tmp_path / "good.npz", a=[1])
    np.savez(tmp_path / "wrong.npz", **arrays)
    with pytest.raises(InputError, match=f"wrong.npz: .*{message}"):
        values_of(ADD, tmp_path)


def test_paths_without_whole_sets_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no inputs"):
        values_of(ADD, tmp_path)
    with pytest.raises(InputError, match=r"cannot read .*absent\.npz"):
        values_of(ADD, tmp_path / "absent.npz")
    (tmp_path / "cut.npz").write_bytes(b"PK\3\4")
    with pytest.raises(InputError, match=r"cut\.npz is neither"):
        values_of(ADD, tmp_path)
    save_data_set(tmp_path / "set", 0, 1)
    (tmp_path / "set/input_1.pb").rename(tmp_path / "set/input_2.pb")
    with pytest.raises(InputError, match=r"input_1\.pb is missing"):
        values_of(ADD, tmp_path / "set")


def test_inputs_past_the_limit_are_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs_module, "MOST_BYTES", 1 << 20)
    np.savez(tmp_path / "1.npz", unknown=[1])
    np.savez_compressed(tmp_path / "2.npz", a=np.zeros(1 << 18))
    with pytest.raises(InputError, match=r"2\.npz, the inputs pass their limit"):
        values_of(ADD, tmp_path)
    with pytest.raises(InputError, match="made-up inputs pass their limit of 256 MB"):
        values_of(ADD, n=1 << 30)
