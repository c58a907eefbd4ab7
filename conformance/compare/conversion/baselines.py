"""Computes the reference outputs of an original, and then those of its conversion on the same inputs and tokens."""

from collections.abc import Sequence

from backends.process import Backend
from conformance.compare.baseline import Baseline, CannotRun
from conformance.compare.conversion.interface import Interface, unrelated
from conformance.compare.conversion.kinship import share_weights
from conformance.compare.conversion.left_padding import warnings_of_left_padding
from conformance.compare.conversion.yardstick import Yardstick
from conformance.model_file import ModelFile
from conformance.models.inputs import InputSet
from conformance.models.progress import Progress
from generators.errors import InputError


def yardstick_of(
    model: ModelFile, original: ModelFile, sets: Sequence[InputSet], ort: Backend, progress: Progress
) -> Yardstick:
    """The baselines of both models. `sets` are the original's input sets.

    Raises CannotRun if the conversion has made a node invalid.
    """
    interface = Interface.of(model, original)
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
    yardstick = Yardstick(own, theirs, interface)
    if padded := next((one for one in sets if one.padded and one.name in taken), None):
        own.caveats += warnings_of_left_padding(yardstick, padded)
        own.notes += own.caveats
    return yardstick
