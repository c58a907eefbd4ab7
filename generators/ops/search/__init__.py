"""Ops that generate text by running a language model in a loop."""

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.dtypes import DType
from generators.ops import generator, generator_except
from generators.ops.search.subgraphs import FEATURES, LanguageModel
from generators.traits import op_traits

_GPT, _T5, _WHISPER = range(3)
_FLOAT32 = np.dtype(np.float32)
# Text, the end of text, the start of decoding, Whisper's special tokens, and then its timestamps.
_EOS, _START = 6, 7
_WHISPER_TOKENS = "translate", "transcribe", "start_of_lm", "no_speech", "no_timestamps", "beginning_timestamp"


def _prompt(node: NodeBuilder, model_type: int, batch: int, pad: int, dtype: DType) -> int:
    """Returns the number of tokens with which the generated sequences begin."""
    shape = [batch, node.length("prompt", 4, tile=0)]
    if model_type == _WHISPER:
        shape.insert(1, FEATURES)
        node.input("input_ids", node.rng("audio").integers(-2, 3, shape), shape, dtype=dtype)
        if not node.has("decoder_input_ids", p=0.6):
            return 1
        forced = node.rng("forced").integers(_START, _START + 3, (batch, node.size("forced tokens", 3)))
        return int(node.input("decoder_input_ids", forced, [batch]).shape[1])
    tokens = node.rng("prompt").integers(1, _EOS, shape)
    padded = np.arange(shape[1]) < node.rng("padding").integers(shape[1], size=(batch, 1))
    node.input("input_ids", np.where(padded & node.sometimes("padded", p=0.3), pad, tokens), shape, dtype=np.int32)
    if node.has("attention_mask", p=0.25):
        node.input("attention_mask", ~padded, shape)
    return shape[1] if model_type == _GPT else 1


def _search(
    node: NodeBuilder, model_type: int, dtype: DType = _FLOAT32, least_vocabulary: int = 12
) -> tuple[int, LanguageModel]:
    """All that the search ops share. Returns the batch size and the model."""
    batch, vocabulary = node.batch(empty=False, tile=0), least_vocabulary + node.one_of("more tokens", 0, 1, 4, 21)
    pad = node.one_of("pad_token_id", _EOS, 0)
    node.attribute("eos_token_id", _EOS)
    node.attribute("pad_token_id", pad)
    node.option("vocab_size", vocabulary)
    node.option("no_repeat_ngram_size", 1, 2, 2, 3)
    bias = np.zeros(vocabulary)
    bias[pad], bias[_EOS] = -40, node.one_of("eagerness to end", 0, 1.5, 3)  # a model never predicts padding
    bias[1:3] += node.usually("repetitiveness", 0, 3, p=0.4)
    model = LanguageModel(node, dtype, bias)
    if model_type == _GPT:
        node.attribute("decoder", model.decoder_only("decoder"))
        if node.has("init_decoder", p=0.2):
            node.attribute("init_decoder", model.decoder_only("init_decoder"))
        node.option("decoder_start_token_id")
    else:
        node.attribute("encoder", model.encoder(audio=model_type == _WHISPER))
        node.attribute("decoder", model.decoder(audio=model_type == _WHISPER))
        node.attribute("decoder_start_token_id", _START)

    length = _prompt(node, model_type, batch, pad, dtype)
    steps = node.usually("one step", node.size("steps", 5, low=2), 1, p=0.05)
    node.input("max_length", [length + steps])
    if not node.sometimes("no min_length", p=0.05 if node.schema.has_input("num_beams") else 0.5):
        node.input("min_length", [node.one_of("min_length", 1, length + 1, length + 2, length, length + 3, 0)])
    if node.has("repetition_penalty"):
        node.input("repetition_penalty", [node.one_of("repetition_penalty", 2.0, 1.3, 0.6, 1.0)], dtype=dtype)
    for name, shape in (("vocab_mask", [vocabulary]), ("prefix_vocab_mask", [batch, vocabulary])):
        if node.has(name, p=0.25):
            node.input(name, node.rng(name).random(shape).argsort() >= vocabulary // 4, shape)
    return batch, model


@generator
def GreedySearch(node: NodeBuilder) -> None:
    _search(node, node.option("model_type", _T5, p=0.05))


@generator
def Sampling(node: NodeBuilder) -> None:
    batch, model = _search(node, node.option("model_type", _T5, p=0.05))
    # The fewer tokens are kept, the more a drawn one proves.
    if node.option("top_p", 0.3, 0.05, 0.6, 0.9, 1.0, p=0.85):
        node.option("min_tokens_to_keep", 1, 3, p=0.5)
    else:  # or no token would be kept
        node.attribute("min_tokens_to_keep", node.one_of("min_tokens_to_keep", 1, 3))
    node.option("temperature", 0.3, 2.0, p=0.4)
    node.option("filter_value", -1e4, -np.inf)
    if node.option("custom", 1) and node.option("presence_penalty", 3.0, p=0.6):
        node.integers("presence_mask", [batch, model.vocabulary], 0, 1)
    if node.has("seed", p=0.6):
        node.integers("seed", [1], 0, 2**31 - 1)
    node.wants("filtered_logits", p=0.05)


def _beam_search(node: NodeBuilder, model_type: int, least_vocabulary: int = 12) -> LanguageModel:
    dtype = node.dtype("length_penalty", np.float32, np.float16, p=0.05)
    _, model = _search(node, model_type, dtype, least_vocabulary)
    node.option("early_stopping", 1, p=0.4)
    beams = node.one_of("num_beams", 2, 3, 1, 4)
    node.input("num_beams", [beams])
    node.input("num_return_sequences", [min(node.size("num_return_sequences", 4), beams)])
    if dtype != np.float32 or not node.sometimes("no length_penalty", p=0.05):
        node.input("length_penalty", [node.one_of("length_penalty", 1.0, 2.0, 0.5, 0.0)])
    node.wants("sequences_scores", p=0.7)
    return model


@generator
def BeamSearch(node: NodeBuilder) -> None:
    _beam_search(node, node.option("model_type", _T5, _T5, _WHISPER, p=0.4))
    if node.has("logits_processor", p=0.1):
        node.input("logits_processor", [0])


@generator_except(
    {
        "model_type=other": "it must be 2",
        "F=int32": "Whisper's input is audio",
        "encoder=omitted": "Whisper has an encoder",
        "decoder_start_token_id=default": "decoding starts with a token",
        "decoder_start_token_id=omitted": "decoding starts with a token",
        "init_decoder=given": "it is only for GPT-2",
        "attention_mask=present": "Whisper's encoder takes no mask",
        "extra_decoding_ids=present": "the schema does not say where their rows of `cross_qk` go",
    }
)
def WhisperBeamSearch(node: NodeBuilder) -> None:
    model = _beam_search(node, node.option("model_type"), least_vocabulary=24)
    cross_qk = bool(node.option("decoder_output_cross_qk", 0, 1, p=0.15))
    node.output("cross_qk", cross_qk)
    if cross_qk:
        node.attribute("decoder", model.decoder(audio=True, cross_qk=True))
        if node.has("cross_qk_layer_head", p=0.7):  # the decoder has one layer with one head
            node.input("cross_qk_layer_head", np.zeros((node.size("pairs", 3), 2)))
    timestamps = (
        node.has("logits_processor") and node.input("logits_processor", [node.usually("processor", 1, 0)]).any()
    )
    if node.wants("non_speech_probs", p=0.06) or timestamps or node.sometimes("special tokens", p=0.5):
        for token, name in enumerate(_WHISPER_TOKENS, _START + 1):
            node.attribute(f"{name}_token_id", token)
    if node.has("temperature", p=0.3):
        node.input("temperature", [node.one_of("temperature", 0.5, 2.0, 1.0)], dtype=model.dtype)


@op_traits("GreedySearch", "Sampling", "BeamSearch", "WhisperBeamSearch")
def _search_traits(case: Case) -> dict[str, str | bool]:
    prompt = case["input_ids"].shape[-1]
    forced = case.value("decoder_input_ids") if case.schema.has_input("decoder_input_ids") else None
    begun = prompt if "encoder" not in case.attributes else 1 if forced is None else forced.shape[-1]
    longest = int(case["max_length"].flat[0])
    return {"one step": longest == begun + 1, "source as long as max_length": prompt >= longest}
