"""Answers "is this op safe on that backend?": a sentence, and the faults to avoid, the worst first."""

from collections.abc import Sequence
from dataclasses import dataclass

from reports.impact import SEVERITIES, WRONG_RESULT, RankedFault, needs_empty, worst_severity
from reports.records import Cell, Finding, ListedFault
from reports.text import counted, summary_of, trigger_text


@dataclass(frozen=True)
class Pitfall:
    """A fault of the op that a user has to stay clear of."""

    severity: str
    reason: str
    triggers: list[str]  # in words; empty if the run did not work them out
    is_rare: bool  # it needs an empty tensor, which few models have
    finding: Finding | None = None  # if this run has shown it
    listed: ListedFault | None = None  # otherwise

    @property
    def has_no_condition(self) -> bool:
        """Whether it is a known fault without a trigger."""
        return not self.triggers and bool(self.listed or (self.finding and self.finding.known))

    @property
    def needs_other_settings(self) -> bool:
        return bool(self.listed and self.listed.settings)

    @property
    def needs_other_processor(self) -> bool:
        return bool(self.listed and self.listed.cpu)


def _of_a_finding(finding: Finding) -> Pitfall:
    is_exact = finding.exact_trigger or bool(finding.known)
    triggers = [trigger_text(one, is_exact) for one in finding.all_triggers] if finding.has_trigger else []
    is_rare = RankedFault([finding]).needs_empty
    return Pitfall(worst_severity(finding), summary_of(finding), triggers, is_rare, finding=finding)


def _of_a_listed_fault(fault: ListedFault) -> Pitfall:
    triggers = [trigger_text(one) for one in fault.triggers if one]
    severity = fault.severity if fault.severity in SEVERITIES else WRONG_RESULT
    return Pitfall(severity, fault.reason, triggers, all(map(needs_empty, fault.triggers)), listed=fault)


def _processor_text(features: Sequence[str]) -> str:
    """`["avx2", "not avx512_vnni"]` gives "with avx2, without avx512_vnni"."""
    words = (f"without {one.removeprefix('not ')}" if one.startswith("not ") else f"with {one}" for one in features)
    return ", ".join(words).replace("with arm64", "of the Arm family").replace("with x86", "of the x86 family")


def condition_text(pitfall: Pitfall) -> str:
    """What a fault needs that this run did not have."""
    if pitfall.listed is None:
        return ""
    needs = []
    if settings := pitfall.listed.settings:
        whose = "the runtime's default settings" if settings.endswith("-default") else "the runtime's optional kernels"
        needs.append(f"{whose} ({settings})")
    if pitfall.listed.cpu:
        needs.append(f"a processor {_processor_text(pitfall.listed.cpu)}")
    return f"It needs {' and '.join(needs)}." if needs else "It is a known fault that no case of this run showed."


@dataclass(frozen=True)
class Answer:
    state: str  # for its colour, as in `Cell.state`
    word: str
    sentence: str
    pitfalls: list[Pitfall]  # on this processor, also with the runtime's other settings
    on_other_processors: list[Pitfall]


def _faults_text(pitfalls: Sequence[Pitfall]) -> str:
    silent = sum(one.severity == WRONG_RESULT for one in pitfalls)
    if len(pitfalls) == 1:
        return "1 fault, which gives wrong results" if silent else "1 fault, which gives no wrong result"
    if silent == len(pitfalls):
        return f"{silent} faults that give wrong results"
    return f"{len(pitfalls)} faults, {silent or 'none'} of which {'give' if silent > 1 else 'gives'} wrong results"


def _verdict(cell: Cell, has_faults: bool) -> tuple[str, str, str]:
    """The state, the short answer, and what the run has seen."""
    ran, right = cell.judged + cell.inconclusive, cell.passes - cell.loose
    if cell.state == "not run":
        return "not run", "not run", "This run gave it no case of this op."
    if not ran and not has_faults:
        return "unsupported", "not supported", f"It refused {counted(cell.unsupported, 'case')} and ran none."
    failed = "new" if cell.state == "new" else "known"
    if cell.status != "confirmed":
        seen = f"{cell.passes} of {counted(ran, 'case')} agreed with an oracle that nothing has checked."
        return failed if has_faults else "unconfirmed", "not proven", seen
    seen = f"{right} of the {counted(ran, 'case')} that it ran {'was' if right == 1 else 'were'} right"
    if weak := cell.loose + cell.inconclusive:
        seen += f", and {weak} had a tolerance too wide to tell"
    seen += f". It refused {cell.unsupported} more." if cell.unsupported else "."
    if has_faults:
        return failed, "only in some forms" if right or cell.further.get("pass") else "no", seen
    if cell.fused == 0:
        return "inconclusive", "not proven", "It fused none of the graphs, so no fusion was tested."
    return ("pass", "yes, in the forms that were tried", seen) if right else ("loose", "not proven", seen)


def answer(cell: Cell, findings: Sequence[Finding]) -> Answer:
    """`findings` are those of the op, on any backend."""
    pitfalls = [_of_a_finding(one) for one in findings if one.backend == cell.backend]
    pitfalls += map(_of_a_listed_fault, cell.also_known)
    pitfalls.sort(key=lambda one: (one.is_rare, SEVERITIES.index(one.severity), one.finding is None))
    elsewhere = [one for one in pitfalls if one.needs_other_processor]
    pitfalls = [one for one in pitfalls if one not in elsewhere]
    own = [one for one in pitfalls if not one.needs_other_settings]
    state, word, sentence = _verdict(cell, bool(own or cell.failures))
    if cell.traded:
        sentence += f" Some passed only with a relaxed tolerance ({', '.join(cell.traded)})."
    if any(one.finding and one.has_no_condition and one.severity == WRONG_RESULT for one in own):
        word = "no"  # there is no form to keep to
    if own:
        sentence += f" It has {_faults_text(own)}."
    if more := len(pitfalls) - len(own):
        if state == "pass":
            state, word = "known", "yes, but not with all settings"
        faults = counted(more, "further fault" if own else "fault")
        sentence += f" This run did not use the runtime's default or optional settings, with which it has {faults}."
    if elsewhere:
        sentence += f" Other processors have {counted(len(elsewhere), 'known fault')} of their own."
    return Answer(state, word, sentence, pitfalls, elsewhere)
