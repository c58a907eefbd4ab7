"""Reads a runtime's error message: what stays the same from one model to the next, and whether it states a limit.

Errors are compared by their gist: the message without the case's op, node and tensors, and without dtypes, shapes,
numbers and temporary paths. `input A has mismatch on dim=0` and `input X has mismatch on dim=2` have one gist.
"""

import re
from collections.abc import Collection

from backends.adapters._common import COMMON_INTERNAL_ERRORS, COMMON_REFUSALS, matches
from backends.worker import MESSAGE_HEAD, MESSAGE_TAIL
from generators.case import Case
from generators.graphs.case import GraphCase
from generators.model import CONSUMED

MASK = "#"

_NUMBER = r"0x[\da-f]+|-?\d+(\.\d+)?(e[-+]?\d+)?"
_TEMPORARY_PATH = re.compile(r"[^\s'\"]*[/\\](te?mp|var/folders)[^\s'\"]*", re.IGNORECASE)
_BRACKETS = re.compile(r"\[[^][]*\]|\{[^{}]*\}")
_PROSE = re.compile(r"[a-z]+ [a-z]+ [a-z]+")
_DTYPE = re.compile(
    r"(\w+_)?(b?(f|fp|float)\d+(_?e\d\w*)?|[iu]\d+|u?int\d+(_t)?|complex\d+|(ml)?float\d*|double|half|bool(ean)?|string)"
    r"|CV_\d+\w+",
    re.IGNORECASE,
)
_NAME = re.compile(r"com\.microsoft|ai\.onnx|[A-Za-z_]\w*")
# Some ops have a tensor with one of these names. Masking the names in every op keeps those ops' gists like the others'.
_COMMON_NAMES = {"a", "input", "inputs", "output", "outputs", "data", "node", "com.microsoft", "ai.onnx"}
_AROUND_A_MASK = re.compile(r"\([#,?\s]*\)|(['\"`])#\1|<#>|\b(Sym|Val)\(#\)")
_RUN_OF_MASKS = re.compile(r"#([\s,x*?.:/+_=-]*#)+")
_WORDS_BEFORE_A_CUT, _WORDS_AFTER_A_CUT = 25, 15

# Wordings that state a limit at any stage, since some runtimes build a model only when it is first called.
_PLAIN_LIMITS = [
    *COMMON_REFUSALS,
    r"\b(up to|at most) .{0,40} supported\b|\bmodel cannot be loaded\b",
    r"unexpected keyword argument|missing \d+ required \w+ argument",  # from a runtime whose ops are Python functions
]
_LIMITS = [
    # At load, these further wordings state a limit too.
    *_PLAIN_LIMITS,
    r"\b(expects?|expected|takes|needs|accepts)\b[^,;]{0,40}\b(inputs?|outputs?|arguments?|operands?)\b",
    r"\brequires?\b",
    r"\b(wrong|invalid|unexpected) (number of (inputs|outputs)|(input|output) (number|count))",
    r"\b(must|has to|needs? to|expect\w* .{0,40}to) be (an? )?(const|static|known|initializer|fixed)",
    r"\b(expects?|expected|needs) (an? )?(const|static|initializer|fixed)",
    r"\bmust (be|have) (\w+ ){0,3}(\d|rank\b|one of\b|a multiple\b|divisible\b|(float|u?int|fp?)\d)",
    r"\b(expects?|expected|needs) (an? )?(\w+ ){0,3}(rank\b|\d-?D\b|multiple of\b)",
    r"\bonly .{0,80}\b(implemented|allowed|handled|accepted|available|can be)\b",
    r"\b(handles?|accepts?|implements?) only\b",
    r"\bunknown (\w+ )?(op|operator|operation|layer|attribute|\w*type)\b",
    r"\bno (\w+ )?(implementation|kernel|converter|conversion|lowering|importer|parser|support)\b",
    r"\b(cannot|can't|can not) (yet )?(handle|import|convert|create layer)\b|\bis not a valid \w*type\b",
]
# Wordings of an internal error. A message with one of them states no limit, whatever else it says.
_NO_LIMITS = [
    *COMMON_INTERNAL_ERRORS,
    r"internal error|panic|out of memory|bad_alloc",
    r"not supported between|unsupported operand|NoneType|NullNode",  # a slip of the runtime's own code
]


def without_particulars(message: str) -> str:
    """A runtime's message without the shapes and numbers of one case."""
    return re.sub(rf"\[[-\d?.,\s]*\]|\{{[-\d?.,\s]*\}}|\([-\d?.,\s]*\)|{_NUMBER}", MASK, message)


def _names_in(case: Case) -> set[str]:
    """The names to mask in a case's messages.

    They include the optional tensors that the case leaves out, or one message would have a gist for each set of inputs.
    """
    names = [*(given.name for given in case.inputs if given), *case.outputs, CONSUMED]
    if not isinstance(case, GraphCase):
        names += [case.op, case.name, *(slot.name for slot in (*case.schema.inputs, *case.schema.outputs))]
    return {name.partition("[")[0] for name in names}


def _causes(message: str) -> str:
    """The part of a message after "Caused by:", as Rust and Java write it. The part before only says where it arose."""
    causes = message.partition("Caused by:")[2].strip()
    return causes if len(causes.split()) > 1 else message


def _without_brackets(text: str) -> str:
    """The text with a mask for each bracketed part, innermost first. A sentence in brackets is no shape, and stays."""
    while True:
        masked = _BRACKETS.sub(lambda found: found[0] if _PROSE.search(found[0]) else MASK, text)
        if masked == text:
            return text
        text = masked


def _outside_brackets(text: str, opening: str, closing: str) -> str:
    """The text up to the first bracket that is never closed."""
    unclosed: list[int] = []
    for position, character in enumerate(text):
        if character in opening:
            unclosed.append(position)
        elif character in closing and unclosed:
            unclosed.pop()
    return text[: unclosed[0]] if unclosed else text


def _without_the_cut(message: str) -> str:
    """A fixed number of words from the start and the end of a message whose middle the worker has cut out.

    The place of the worker's cut depends on the lengths of names and shapes, so the words near it are not comparable.
    """
    head, cut, tail = message[: -MESSAGE_TAIL - 3], message[-MESSAGE_TAIL - 3 : -MESSAGE_TAIL], message[-MESSAGE_TAIL:]
    if cut != "..." or len(head) < MESSAGE_HEAD:
        return message
    before, after = _outside_brackets(head, "[{", "]}"), _outside_brackets(tail[::-1], "]}", "[{")[::-1]
    if before == head:
        before = " ".join(_without_brackets(head).split()[:-1][:_WORDS_BEFORE_A_CUT]) + " "
    if after == tail:
        after = " " + " ".join(_without_brackets(tail).split()[1:][-_WORDS_AFTER_A_CUT:])
    return before + MASK + after


def gist(message: str, case: Case | None = None, names: Collection[str] = ()) -> str:
    """The message with `#` for the case's op, node and tensors, for other `names`, and for types and sizes."""
    masked_names = {*_COMMON_NAMES, *names, *(_names_in(case) if case else ())}

    def masked(word: re.Match[str]) -> str:
        is_a_size = re.sub(r"(_\d+)+$", "", word[0]) in masked_names  # a symbolic size bears its tensor's name
        return MASK if word[0] in masked_names or is_a_size or _DTYPE.fullmatch(word[0]) else word[0]

    text = _without_brackets(_TEMPORARY_PATH.sub(MASK, _causes(_without_the_cut(message))))
    text = re.sub(_NUMBER, MASK, _NAME.sub(masked, text))
    while True:
        shorter = _RUN_OF_MASKS.sub(MASK, _AROUND_A_MASK.sub(MASK, text))
        if shorter == text:
            return text
        text = shorter


def pattern_for(message_gist: str) -> str:
    """A regular expression that finds each message with this gist. Empty if too few words are left to go by."""
    pieces = [piece.strip() for piece in message_gist.split(MASK) if re.search(r"[A-Za-z]{3}", piece)]
    return ".*".join(re.sub(r"([][\\^$.|?*+(){}])", r"\\\1", piece) for piece in pieces)


def names_a_type(message: str) -> bool:
    return "type" in message.lower() or any(_DTYPE.fullmatch(word) for word in _NAME.findall(message))


def states_a_limit(message: str, stage: str, op: str) -> bool:
    """Whether an error's message states a limit of the runtime, such as "expected 7..=14 inputs".

    Once a model has loaded, only the plainest wording counts, such as "unsupported".
    """
    if matches(_NO_LIMITS, message):
        return False
    is_not_in_a_table_of_ops = message.startswith(f"KeyError: '{op}'")
    return is_not_in_a_table_of_ops or matches(_LIMITS if stage == "load" else _PLAIN_LIMITS, message)
