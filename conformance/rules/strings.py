from conformance.rules import rule

rule(
    "Tokenizer",
    gaps=[
        "As in ONNX Runtime, separators apply one after the other, each with its longest match.",
        "If no text has a token, the last axis is empty even with `mark`, as in ONNX Runtime.",
        "An input of the shape [0, C] is not described. It gives [0, 0], as in ONNX Runtime.",
        "The oracle reads regular expressions with Python's `re`. It rejects RE2's Unicode and POSIX classes.",
    ],
)
rule("MurmurHash3", gaps=["As in ONNX Runtime, the key is a string's UTF-8, or a number's little-endian bytes."])
