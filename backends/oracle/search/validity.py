"""The rules of validity of the search ops. Of a subgraph they know only what it declares."""

import math

from onnx import GraphProto, TensorProto, TypeProto, helper

from backends.oracle.core.validity import Validity, validity_of

_GPT, _T5, _WHISPER = range(3)
_WHISPER_TOKENS = "translate", "transcribe", "start_of_lm", "no_speech", "no_timestamps", "beginning_timestamp"


def _logits(node: Validity) -> TypeProto.Tensor:
    found: list[TypeProto.Tensor] = [info.type.tensor_type for info in node.decoder.output if info.name == "logits"]
    node.check(found, "`decoder` must have an output `logits`")
    return found[0]


def _has_type(node: Validity, name: str, declared: TypeProto.Tensor) -> bool:
    return declared.elem_type in (TensorProto.UNDEFINED, helper.np_dtype_to_tensor_dtype(node[name].dtype))


def _logits_width(node: Validity) -> float:
    """Infinite where the decoder does not declare it."""
    sizes = _logits(node).shape.dim
    return sizes[-1].dim_value if sizes and sizes[-1].dim_value > 0 else math.inf


def _table_rows(graph: GraphProto) -> float:
    """Of the table in which the graph looks up its first input. Infinite where it does something else."""
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    lookups = (step for step in graph.node if step.op_type == "Gather" and step.input[1:] == [graph.input[0].name])
    by_row = (step for step in lookups if not any(attribute.i for attribute in step.attribute))
    return min((rows.get(step.input[0], math.inf) for step in by_row), default=math.inf)


def _check_source(node: Validity, subgraph: str) -> None:
    """`input_ids` is the first input of this subgraph."""
    graph = getattr(node, subgraph)
    node.check(graph.input, f"`{subgraph}` must have an input for `input_ids`")
    declared = graph.input[0].type.tensor_type
    if node.model_type == _WHISPER:
        rule = f"`input_ids` must have the type of the first input of `{subgraph}`"
        node.check(_has_type(node, "input_ids", declared), rule)
        node.shape("input_ids", "batch, features, source")
        node.shape("attention_mask", "batch, source", "batch, features, source")
    else:
        node.check(node["input_ids"].dtype.kind == "i", "`input_ids` must hold tokens, which are int32")
        node.shape("input_ids", "batch, source")
        node.shape("attention_mask", "batch, source")
        node.within("input_ids", 0, (node.vocabulary if node.model_type == _GPT else _table_rows(graph)) - 1)
    if sizes := [str(size.dim_value) if size.dim_value > 0 else "_" for size in declared.shape.dim[1:]]:
        node.shape("input_ids", ", ".join(["batch", *sizes]))
    node.require("source > 0")
    node.within("attention_mask", 0, 1)


def _check_vocabulary_mask(node: Validity, name: str, *leading: str) -> None:
    node.shape(name, ", ".join([*leading, "vocabulary" if node.vocabulary < math.inf else "_"]))


def _check_search(node: Validity, forced: bool = False) -> None:
    """All that the search ops share. Names `vocabulary`, and `begun`, the number of tokens before the first step."""
    has_encoder = node.encoder is not None
    node.check(has_encoder == (node.model_type != _GPT), "`encoder` must be given exactly when `model_type` is not 0")
    node.let(logits_width=_logits_width(node))
    node.require("-1 <= vocab_size <= logits_width")
    node.let(vocabulary=node.vocab_size if node.vocab_size > 0 else node.logits_width)
    node.require("0 <= eos_token_id < vocabulary", "0 <= pad_token_id < logits_width")
    node.at_least(0, "no_repeat_ngram_size")
    _check_source(node, "encoder" if has_encoder else "decoder" if node.init_decoder is None else "init_decoder")
    if not has_encoder:
        node.let(begun=node.source)
    elif forced:
        node.shape("decoder_input_ids", "batch, begun")
        node.check(node.begun, "`decoder_input_ids` must hold at least one token")
        node.within("decoder_input_ids", 0, node.vocabulary - 1)
        node.require("-1 <= decoder_start_token_id < vocabulary")
    else:
        node.require("0 <= decoder_start_token_id < vocabulary")
        node.let(begun=1)

    node.scalar("max_length", "min_length", "repetition_penalty")
    node.let(max_length=node["max_length"].item())
    node.check(
        node.max_length > node.begun, f"`max_length` must exceed the {node.begun} tokens that the text begins with"
    )
    node.within("min_length", 0)
    if node.has("repetition_penalty"):
        node.let(repetition_penalty=node["repetition_penalty"].item())
        node.require("repetition_penalty > 0")
    _check_vocabulary_mask(node, "vocab_mask")
    _check_vocabulary_mask(node, "prefix_vocab_mask", "batch")
    node.within("vocab_mask", 0, 1)
    node.within("prefix_vocab_mask", 0, 1)


def _known_vocabulary(node: Validity) -> int:
    return int(node.vocabulary) if node.vocabulary < math.inf else 1


def _count_steps(node: Validity, beams: int = 1) -> None:
    """Each step scores the vocabulary, and copies a cache that is as long as the text."""
    node.computes(max(node.batch, 1), beams, node.max_length - node.begun, _known_vocabulary(node) + node.max_length)


@validity_of("GreedySearch")
def _greedy_search(node: Validity) -> None:
    node.one_of("model_type", _GPT, _T5)
    _check_search(node)
    _count_steps(node)


@validity_of("Sampling")
def _sampling(node: Validity) -> None:
    _greedy_search(node)
    node.require("temperature > 0", "top_p >= 0", "0 <= min_tokens_to_keep <= vocabulary")
    node.one_of("custom", 0, 1)
    _check_vocabulary_mask(node, "presence_mask", "batch")
    node.scalar("seed")
    node.computes(node.batch, _known_vocabulary(node) ** 2)  # the nucleus compares each two tokens


@validity_of("BeamSearch")
def _beam_search(node: Validity) -> None:
    node.one_of("model_type", _GPT, _T5, _WHISPER)
    node.one_of("early_stopping", 0, 1)
    _check_search(node, forced=node.has("decoder_input_ids"))
    node.scalar("num_beams", "num_return_sequences", "length_penalty", "logits_processor")
    node.let(num_beams=node["num_beams"].item(), num_return_sequences=node["num_return_sequences"].item())
    node.require("1 <= num_return_sequences <= num_beams")
    node.within("logits_processor", 0)
    if any(map(node.wants, ("sequences_scores", "scores", "non_speech_probs"))):
        for name in filter(node.has, ("length_penalty", "repetition_penalty")):
            rule = f"`{name}` sets the type of the scores, and so must have that of the logits"
            node.check(_has_type(node, name, _logits(node)), rule)
    _count_steps(node, node.num_beams)


@validity_of("WhisperBeamSearch")
def _whisper_beam_search(node: Validity) -> None:
    node.one_of("model_type", _WHISPER)
    _beam_search(node)
    given = [name for token in _WHISPER_TOKENS if getattr(node, name := f"{token}_token_id") is not None]
    node.require(*(f"-1 <= {name} < vocabulary" for name in given))
    if (
        "beginning_timestamp_token_id" in given
        and node.has("logits_processor")
        and node["logits_processor"].item() == 1
    ):
        node.at_least(1, "beginning_timestamp_token_id")  # the tokens of text come first
    if node.wants("non_speech_probs"):
        node.check(
            node.no_speech_token_id not in (None, -1), "the output `non_speech_probs` needs `no_speech_token_id`"
        )
    if node.wants("cross_qk"):
        node.check(node.decoder_output_cross_qk, "the output `cross_qk` needs `decoder_output_cross_qk`")
    if node.decoder_output_cross_qk:
        others = [info for info in node.decoder.output[1:] if not info.name.startswith("present")]
        node.check(others, "with `decoder_output_cross_qk`, `decoder` must have outputs beside its logits and caches")
    node.shape("cross_qk_layer_head", "_, 2")
    node.within("cross_qk_layer_head", 0)
    node.shape("extra_decoding_ids", "batch, _")
    node.within("extra_decoding_ids", high=node.vocabulary - 1)
    node.scalar("temperature")
    node.within("temperature", 0)
