from conformance.rules import rule

_SUBGRAPHS = (
    "The subgraphs are run by onnx.reference, so they must be of standard ops. Their logits are allowed the rounding "
    "of one sum over the vocabulary; those of generated models are exact."
)
_GAPS = [
    "The subgraphs' inputs and outputs are not stated. They are ONNX Runtime's for GPT-2, T5 and Whisper.",
    "As in ONNX Runtime, positions count the tokens that are not padding, even with an `attention_mask`.",
    "As in ONNX Runtime, the end-of-sequence token is left out of `sequences`. All from there on is padding.",
    "The repetition penalty has no formula. It multiplies negative scores and divides the others.",
]

rule("GreedySearch", reason=f"{_SUBGRAPHS} Either token of a near tie is right.", gaps=_GAPS)
rule(
    "Sampling",
    reason=f"{_SUBGRAPHS} Each token must be one that can be drawn after those before it. How often is not judged.",
    gaps=[
        *_GAPS,
        "With `top_p` and `min_tokens_to_keep` both at their default of 0 no token is kept, and any is right.",
        "The `custom` logic is not described. It is held to the same tokens, after the presence penalty.",
        "`filtered_logits` are taken to be those of the last step.",
    ],
    random=True,
)
rule(
    "BeamSearch",
    "WhisperBeamSearch",
    reason=f"{_SUBGRAPHS} After a near tie between candidates, that prompt's results are open.",
    gaps=[
        *_GAPS,
        "The search is not described. As in ONNX Runtime, penalties and temperature apply to log probabilities, a "
        "sequence may end only among the best `num_beams` candidates, and its length includes the prompt.",
        "In `scores`, a banned token is -inf or any number as good. The first step of all beams but one is open, and "
        "so are the steps after a prompt is done.",
        "`logits_processor` 1 is not described. It stands for Whisper's timestamp rules, as ONNX Runtime has them.",
        "Whisper's `cross_qk` has a row for each run of the decoder that led to the returned sequence, so none for a "
        "token that the encoder chose. The rows after its end are open, and there may be any number of them. ONNX "
        "Runtime gives it only on CUDA, for a decoder of DecoderMaskedMultiHeadAttention, so no kernel confirms this.",
    ],
)
