"""What the messages of ONNX Runtime mean, in any of its builds."""

import re

from ._common import COMMON_INTERNAL_ERRORS, COMMON_REFUSALS, MissingOp, matches

# A message that matches one of these is a clean refusal. Any other is an internal error on a valid model.
REFUSALS = [
    *COMMON_REFUSALS,
    r"Weight (zero point must be zero|point must be constant)|sequence_lens\. All values must be > 0",
    r"model_type == IGenerationParameters::kModelTypeGpt was false",
    r"output_cross_qk could only work with has_decoder_masked_attention",
    # The schema of an older release, or a build without the type.
    r"Unrecognized attribute|Invalid tensor data type \d+",
    r"has (in|out)put size \d+ not in (range|allowed)|is marked single but has an empty string",
    r"Type '\S+' of input parameter .* is invalid",
    r"is under development and support for this is limited",
    r"is not currently registered or supported",
    # Limits of the standard ops in graphs.
    r"Pad should be smaller than kernel|Pad reflect: \w+-pad \S+ exceeds maximum allowed",
    r"MatmulInteger : input1 zero point must be a scalar|with type float8 should have no zero point",
    # Limits of the normalizations and other elementwise kernels.
    r"should have \d dimensions?(,| and) dimension size (is )?known",
    r"Size of X\.shape\[axis:\] must be at least 1|hidden_size must be positive",
    r"(branch and hidden dimensions|X last dimension) must be positive",
    r"Input 0 is expected to have 1 or more dimensions, got 0",
    r"Attribute border needs to be specified",
    # Limits of the matrix products and of GatherBlockQuantized. FusedGemm needs an activation, with its parameters.
    r"unknown kernel type|No attribute with name:'(alpha|beta|gamma)'is defined",
    r"MatMulNBits block_size must not exceed|zero point and scale of input b should have same shape size",
    r"data tensor must have rank > 1|For uint8_t data, quantize_axis must be the last dimension",
    r"gather_axis and quantize_axis must not be the same",
    r"Post-activation SwiGLU clipping currently requires CUDA|CPU bfloat16 QMoE requires a shared layout",
    r"Shared CPU QMoE requires interleaved SwiGLU without sparse mixer",
    r"Dynamic pads tensor is required|channels_last layout currently supports 1D and 2D kernels",
    r"q_norm_weight / k_norm_weight require do_rotary=1",
    r"currently supports .{0,30} only|expert_weight_bits'? must be (4 or 8|2, 4, or 8)",
    # Limits of the attention kernels with a cache.
    r"head_size (\(\d+\) )?must be a multiple of \d+|block_size must be a power of two and at least 16",
    r"cos_cache dimension 1 must be <= head_size / 2 and a multiple of 8",
    r"batch_size must be 1 when sequence_length > 1 and past context is given",
    r"present_key and present_value must (be provided for quantized KV cache|both be provided or both omitted)",
    r"CPU GroupQueryAttention requires k_quant_type == v_quant_type",
    r"seqlens_k\[\d+\] = \d+ is too small for sequence_length",  # a padded prompt into a windowed cache
    r"'mask_index' with 4D data shall have is_unidirectional set to false",
    r"Attention cannot have both past and attention_bias",
    r"^past_present_share_buffer_ was false",
    r"past_sequence_length must be non-negative and less than max_sequence_length \((\d+)\), got \1$",
]
# Further limits, in the words of the CUDA provider of 1.32. On the CPU the same words can be a fault.
CUDA_LIMITS = [
    # Sizes that do not fit a kernel's tiles or vectors.
    r"requires (hidden_size|inter_size|hidden_size and inter_size|K|block_size|cols|head size|head_size) "
    r"(to be |in |>= |<= |divisible by )",
    r"requires (k in 1\.\.|even k and n|n a multiple of|a head size no greater|head_size == v_head_size)",
    r"caches require head_size <=|KV cache rows require head size|row size must be a multiple of 16 bytes",
    r"must be a multiple of 16 (for the compaction shift|to stage the KV cache)",
    r"Head size must be divisible by|GQA head size must be a multiple of eight|rows and cols must be divisible by 4",
    r"2-bit dequantization block_size must not exceed|requires valid dimensions and width <=",
    r"rotary_offset'? must be non-?negative and a multiple of 8|rotary_embedding must be 32, 64 or 128",
    r"qk_head_size must be equal to v_head_size|QK head size should be same as V head size",
    r"currently qkv hidden size should be same|num_heads should be no larger than",
    # Sizes that do not fit the device.
    r"too large for (the |a )?CUDA|exceeds? (the )?CUDA [\w -]{0,30}limit|requires too many (thread )?blocks",
    r"must be <= max_threads_per_block|exceeds max threads|requires more than 48 KiB",
    r"bytes of (dynamic |opt-in )?shared memory|(exceeds|fits in) (the )?(device )?shared-memory",
    r"requires too much shared memory|lacks the shared memory resources",
    # Older or other GPUs.
    r"requires (a |CUDA )?compute capability|requires (Ampere|SM\d+|device major version)|need sm\d+ or high",
    r"PagedAttention requires FlashAttention",
    # Forms that a kernel lacks.
    r"engine requires float16 or bfloat16|requires fp16 or bf16|query_seqlens requires causal=1",
    r"requires quantize_axis to be the last axis|FP8 output requires input C to be",
    r"CUDA QMoE (dense fallback |with prepacked weights )?requires (block-wise|canonical|raw weights|interleaved)",
    r"GEGLU requires (fused FC1|gate/up projections fused)|extended CausalConvWithState requires",
    r"scale\w* must be constant|Weight should be ORDER_COL|other matrix must be ORDER_ROW",
    r"is not enabled in this build|is not compiled, and this QMoE configuration",
]
# Internal errors that read like refusals. The first is an output that the kernel never made.
INTERNAL_ERRORS = [r"Unsupported OrtValue type", *COMMON_INTERNAL_ERRORS]
LEFT_TO_CPU = r"fallback to CPU EP has been explicitly disabled|Provider type for .* is not set|fell back to wasm"
UNKNOWN_OP = r"is not a registered function/op|No Op registered for"
# Cut from messages, in this order.
CLUTTER = [
    r"^.*?ERROR_MESSAGE: |\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"Non-zero status code returned while running \w+ node\. Name:'.*?' Status Message: ",
    r"Error in execution: ",
    r"Exception during (initialization|loading): |Failed to load model with error: |This is an invalid model\. ",
    r"In Node, \(.*?\) , Error |(?<=Node)( ?\(\S*\))? with schema\(\S*\)| in node \(\S*\)",
    r"Node ?(\(\S*\)|:\S*) (Op \(\w+\) )|Node:\S* |(?<=Node) ?\(\S*\)|\[\w+InferenceError\] ",
    r"(?<=\()node:'.*?' (?=ep:)|(?<=Invalid model\. Node input )'.*?' ",
    r"Exception while Loading Network for graph \S+ |Exception from \S+:\d+: |(Check '.*?' failed )at \S+:\d+: ",
    # A source position, and the function's name as Microsoft's compiler gives it, with spaces in templates only.
    r"\b[A-Za-z]:\\\S+\.(cc|h|cpp|cu|hpp):\d+ (?:[^\s<>]|<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>)+( \(\))? ?",
    # A source position, and the C++ signature or function name that follows it.
    r"\S*[/\\]\S+\.(cc|h|cpp|cu|hpp):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)( const)?"
    r"(::<lambda\(.*?\)>)*( \[(with|\w+ =) [^\]]*\])? ?",
    r"\S+\.(cc|h|cpp|cu|hpp):\d+ \S+ ?",
    r"^.* was false\. (?=\S)",
    r" (node )?with name '.*?'|\b0x[0-9a-f]{6,}| Stacktrace:.*",
]


def compile_patterns() -> None:
    """Into the cache of `re`. That takes as long as dozens of models, so a process does it before it forks."""
    translated("", is_refusal=False, on_cpu=True)
    matches(INTERNAL_ERRORS, "")


def translated(text: str, *, is_refusal: bool, on_cpu: bool) -> Exception:
    """`is_refusal` says that the error's code or class marks it as one."""
    text = message = " ".join(text.split())
    for pattern in CLUTTER:
        message = re.sub(pattern, "", message)
    message = message.strip() or text
    if re.search(UNKNOWN_OP, text):
        return MissingOp(message)
    if re.search(LEFT_TO_CPU, text) and not on_cpu:
        return NotImplementedError("the provider does not take this node")
    if (is_refusal or matches(REFUSALS, message)) and not matches(INTERNAL_ERRORS, message):
        return NotImplementedError(message)
    return RuntimeError(message)
