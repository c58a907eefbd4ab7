"""The right outputs of an original, and then those of its conversion on the same inputs and tokens."""

from collections.abc import Sequence
from dataclasses import replace

from backends.process import Backend
from conformance.compare.baseline import Baseline, CannotRun
from conformance.compare.conversion.interface import Interface, unrelated
from conformance.compare.conversion.kinship import share_weights
from conformance.compare.conversion.yardstick import Yardstick
from conformance.compare.decoding import Decoder
from conformance.model_file import ModelFile
from conformance.models.inputs import InputSet
from conformance.models.progress import Progress
from generators.dtypes import Array
from generators.errors import InputError


def _padded_on_the_left(original: ModelFile, sets: Sequence[InputSet]) -> tuple[InputSet, Array] | None:
    """A made-up set with its masks reversed, and where its padding is. A fusion may take a mask for a length.

    A decoder gets none, since its steps and its caches are laid out for padding on the right.
    """
    padded = next((one for one in sets if one.padded), None)
    if not padded or Decoder.of(original.proto.graph):
        return None
    masks = {name: one[:, ::-1].copy() for name, one in padded.values.items() if "mask" in name and one.ndim == 2}
    if not masks:
        return None
    first = next(iter(masks.values()))
    name = padded.name.replace("padded", "padded on the left")
    return replace(padded, name=name, values=padded.values | masks), first != first[:, -1:]


def yardstick_of(
    model: ModelFile, original: ModelFile, sets: Sequence[InputSet], ort: Backend, progress: Progress
) -> Yardstick:
    """`sets` are the original's. Raises CannotRun if the conversion has made a node invalid."""
    interface = Interface.of(model, original)
    padding = {}
    if on_the_left := _padded_on_the_left(original, sets):
        sets, padding = [*sets, on_the_left[0]], {on_the_left[0].name: on_the_left[1]}
    try:
        theirs = Baseline(original, sets, ort, progress)
    except InputError as error:
        raise InputError(f"--original: {error}") from None
    taken = {trial.name for trial in theirs.trials}
    tokens = [trial.right.inputs["input_ids"] for trial in theirs.trials if trial.step]
    try:
        own = Baseline(model, [interface.fed(one) for one in sets if one.name in taken], ort, progress, tokens)
    except CannotRun:
        if share_weights(model, original) is False:
            raise unrelated("they have no weight in common, and it cannot run on the original's inputs") from None
        raise
    own.notes = list(dict.fromkeys([*theirs.notes, *own.notes]))
    return Yardstick(own, theirs, interface, padding)
