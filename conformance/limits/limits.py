"""Tells a backend's limits from its faults.

A case that has a missing feature is still run. It counts as unsupported only if it fails as that feature would make it
fail. Nothing is hidden within a backend's claims: a claimed case that meets a limit stays a failure.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from backends.adapters._common import matches
from backends.claims import is_claimed
from backends.kinds import KINDS, BackendSpec
from conformance.check.causes import Cause
from conformance.check.execute import Runner, stated_readings
from conformance.check.messages import gist, names_a_type, pattern_for, states_a_limit
from conformance.check.verdict import CheckResult
from conformance.limits.lacks import features_met, is_dtype
from conformance.limits.probes import SYMBOLIC_OUTPUTS
from reports.records import Lack, Limit

# Built-in adapters that, like a user's, have no list of their runtime's own refusals.
_WITHOUT_A_LIST = "tract", "tinygrad", "opencv", "ort-openvino"


def has_unknown_limits(spec: BackendSpec) -> bool:
    """Whether the backend's limits have to be learnt from probes and from the wording of its errors."""
    return not spec.is_built_in or spec.kind not in KINDS or spec.kind in _WITHOUT_A_LIST


def accepted_if_stated(lack: Lack, features: Collection[str], spec: BackendSpec) -> Lack:
    """The lack, marked as accepted if its name is among `features` or its message among the backend's `refusals`."""
    return replace(lack, accepted=lack.feature in features or matches(spec.refusals, lack.message))


def _may_explain(lack: Lack, result: CheckResult) -> bool:
    """Whether a case that has the lacked feature ends as the lack may make it end, though not in the probe's words."""
    if lack.verdict == "mismatch":  # what the runtime computes for such a model is anybody's guess
        return result.verdict in ("mismatch", "error")
    if lack.verdict == result.verdict == "error":
        # An op may take a type that Add does not, and fail for a reason of its own.
        return not is_dtype(lack.feature) or names_a_type(result.outcome.message)
    return False


@dataclass(frozen=True)
class Limits:
    spec: BackendSpec
    lacks: Sequence[Lack] = ()
    trades: Collection[str] = ()  # the relaxed tolerances that the user's known findings accept
    accepts_all: bool = False  # a built-in backend's limits need no acceptance, since its listed release checks them

    def _limit_of(self, result: CheckResult) -> Limit | None:
        """The limit that a failure or refusal shows, if any.

        The best sign is the very message of a failed probe, the next a wording that states a limit, and the last that
        the case has a feature which the backend lacks.
        """
        outcome, features = result.outcome, features_met(result) if self.lacks else ()
        message_gist = "" if result.verdict == "mismatch" else gist(outcome.message, result.case)
        met = [lack for lack in self.lacks if not lack.is_fault and lack.feature in features]
        lack = next((lack for lack in met if message_gist in lack.gists), None)
        is_stated = result.verdict == "error" and states_a_limit(outcome.message, outcome.stage, result.case.op)
        if lack is None and is_stated and (pattern := pattern_for(message_gist)):
            return Limit(outcome.message, pattern=pattern, accepted=self.accepts_all)
        if lack := lack or next((lack for lack in met if _may_explain(lack, result)), None):
            is_clean = result.verdict == "unsupported"
            return Limit(lack.message, lack.feature, accepted=is_clean or lack.accepted or self.accepts_all)
        return None

    def trades_in(self, result: CheckResult, backend: Runner) -> list[Limit]:
        """A limit for each relaxed tolerance that a pass needed, and that was only presumed and not stated.

        Many runtimes compute a float16 model in float16, where the tolerance assumes float32 within an op. That is no
        wrong result.
        """
        envelopes = result.comparison.envelopes if result.comparison and not result.causes else []
        presumed = [one.text for one in envelopes if one not in stated_readings(backend, result.case)]
        return [Limit(text, trade=text, accepted=text in self.trades or self.accepts_all) for text in presumed]

    def applied(self, result: CheckResult) -> CheckResult:
        """The result, turned into a refusal if it only shows a limit and the backend does not claim the case."""
        is_settled = result.verdict == "error" and result.outcome.stated_refusal
        if result.verdict not in ("unsupported", "error", "mismatch") or is_settled:
            return result
        limit = self._limit_of(result)
        # No trait tells whether the sizes of outputs are symbolic, so no claim can be about that.
        if limit is None or (limit.lack != SYMBOLIC_OUTPUTS and is_claimed(self.spec, result.case)):
            return result
        return replace(result, verdict="unsupported", causes=[], limit=limit)

    def fault_behind(self, result: CheckResult, cause: Cause | None = None) -> Lack | None:
        """The lack that is a bug of the runtime and that this failure shows as its probe did, if there is one."""
        faults = [lack for lack in self.lacks if lack.is_fault and lack.verdict == result.verdict]
        features = features_met(result) if faults else ()
        for lack in (lack for lack in faults if lack.feature in features):
            causes = [cause] if cause else result.causes
            if not is_dtype(lack.feature) or any(_is_about_the_type(one, lack) for one in causes):
                return lack
        return None


def _is_about_the_type(cause: Cause, lack: Lack) -> bool:
    """Whether the cause points at the lack's dtype. Every case has some dtype, so having it proves nothing."""
    if lack.message.startswith("the output is "):
        return cause.text.startswith(("wrong dtype", f"{lack.feature} narrowed"))
    return cause.text.startswith(f"{lack.feature} narrowed")
