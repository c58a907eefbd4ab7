"""What a run has to do, and the backends of one judging process."""

import hashlib
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from backends.claims import unclaimed_defaults
from backends.cpu import processor
from backends.kinds import KINDS, VARIANTS, BackendSpec
from backends.listed import has_listed_release, listed_build
from backends.process import Backend
from backends.secrets import without_secrets
from backends.specs import chosen_or_default, resolve
from conformance.known.entries import KnownFinding, borrowed_by, names_of
from conformance.known.listing import faults_not_shown
from conformance.known.load import load_known, read_limits
from conformance.known.misspellings import of_grants, of_known, of_limits
from conformance.known.stated_limits import with_stated
from conformance.limits.lacks import Prober
from conformance.limits.limits import Limits, accepted_if_stated, has_unknown_limits
from conformance.limits.sanity import check_sanity
from conformance.ops import select_ops
from conformance.ops_config import OpsConfig, read_ops_config
from conformance.options import RunOptions
from conformance.rules import rule_of
from conformance.run.cell import CellJudge, CellResult
from conformance.run.fuzz import fuzz
from conformance.run.reduced_build import PromisedBackend, covered_ops, promised_cases, uncovered_ops
from conformance.run.snapshots import CellWatch
from conformance.subsets import Subsets
from conformance.triage.witnesses import Witnesses
from generators.case import Case
from generators.conditions import Conditions
from generators.drawing import draw_graphs, draw_profile
from generators.engine import check_engine
from generators.errors import InputError
from generators.folder import read_cases
from generators.graphs.patterns import PATTERNS
from generators.graphs.walk import covered
from generators.ops import GENERATORS
from generators.real import forms_of, nodes_by_architecture
from generators.recipes import Drawn
from reports.records import BackendInfo, Lack, NearMisses, RuleInfo, Run, installed_version

_BOUNDS = "7"  # raise it when tolerances change, since a diff must not compare their uses across such a change


def _suite_digest() -> str:
    """A hash of all the files that decide a verdict, so that two checkouts of one version are told apart."""
    root, digest = Path(__file__).resolve().parents[2], hashlib.sha256()
    files = (path for package in ("backends", "conformance", "generators") for path in (root / package).rglob("*"))
    for name in sorted(path.relative_to(root).as_posix() for path in files if path.suffix in (".py", ".toml", ".json")):
        content = (root / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(name.encode() + content.replace(b"from opconform.", b"from "))  # the wheel's imports
    return digest.hexdigest()[:12]


def _adapter_digest(spec: BackendSpec) -> str:
    """A hash by which a diff notices that the user's adapter was edited. Ours count as the suite's code."""
    if spec.is_built_in or not spec.adapter.is_file():
        return ""
    return hashlib.sha256(spec.adapter.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12]


@cache
def this_machine() -> dict[str, Any]:
    """The `versions` and `processor` of a run."""
    name, features = processor()
    packages = {package: installed_version(package) for package in ("opconform", "numpy", "hypothesis", "onnx")}
    system = f"{platform.system()} {platform.machine()}"
    return {
        "versions": {"python": platform.python_version(), **packages, "suite": _suite_digest(), "bounds": _BOUNDS},
        "processor": {"name": name, "platform": system, "features": sorted(features)},
    }


def _can_be_held_to_its_list(backend: Backend) -> bool:
    """Whether the backend is the listed release, or has a listed release against which it can be checked."""
    return backend.is_listed or listed_build(backend.spec) is not None


def rule_info(op: str) -> RuleInfo:
    rule = rule_of(op)
    return RuleInfo(
        rule.reason, {switch.text: why for switch, why in rule.accepts.items()}, list(rule.gaps), rule.random
    )


class Job:
    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self.ops = select_ops(options.op, with_graphs=options.suite == "fusions")
        self.notes: list[str] = []  # for the user, at the end
        self._config = read_ops_config(Path(options.ops_config)) if options.ops_config else None
        if self._config:
            self._keep_listed_ops(self._config)
        if options.suite == "fusions":
            self._keep_patterns()
        self._subsets = Subsets(self.ops, options.where or (), options.like, options.profile == "real")
        self.ops = self._subsets.ops
        if options.profile == "real":
            self._keep_real_ops()
        # Shards divide the ops and not the cells, since the backends of one op are compared with each other.
        index, count = options.shard or (1, 1)
        self.shard_ops = self.ops[index - 1 :: count]
        names, self.left_out = chosen_or_default(options.backend, options.defaults)
        specs = self._configured = [resolve(name) for name in names]
        self._own_known = [*map(Path, options.known or []), *(path for spec in specs for path in spec.known)]
        self._known = [] if options.no_known else load_known(self._own_known)
        self._stated = [] if options.no_known else [table for path in self._own_known for table in read_limits(path)]
        make = PromisedBackend if self._config else Backend
        self.backends = {spec.name: make(with_stated(spec, self._stated), options.case_timeout) for spec in specs}
        self.lacks: dict[str, list[Lack]] = {}  # by backend, once it has been probed
        self._witnesses: dict[str, Witnesses] = {}
        self._to_retry: dict[str, list[list[Case]]] = {}
        for cases in (read_cases(Path(folder)) for folder in options.retry or ()):
            self._to_retry.setdefault(cases[0].op, []).append(cases)

    def _warnings(self) -> list[str]:
        found = of_known([entry for entry in self._known if not entry.built_in])
        listed = {entry.backend for entry in self._known if entry.built_in}
        found += [text for table in self._stated for text in of_limits(table)]
        for spec in self._configured:
            found += [*of_grants(spec), *unclaimed_defaults(spec)]
            if spec.kind in listed and not spec.is_built_in:
                found.append(
                    f"{spec.name} is your own adapter, so the built-in known findings of {spec.kind} do not apply"
                )
        return [f"warning: {text}" for text in found]

    def _notes_on_builds(self, eager: bool) -> Iterator[str]:
        """A note on each backend that is not the release for which the known findings were written."""
        for name, backend in self.backends.items():
            if not has_listed_release(backend.spec) or backend.is_listed:
                continue
            if not _can_be_held_to_its_list(backend):
                yield (
                    f"warning: {name} is not checked against the listed release, {KINDS[backend.spec.kind].listed}, so "
                    "the built-in known findings do not apply, and a refusal is never an error"
                )
            elif eager and backend.listed:
                yield (
                    f"{name} is a later release or your own build, so its known faults and its refusals were checked "
                    f"against {backend.listed.spec.name}"
                )

    def _keep_listed_ops(self, config: OpsConfig) -> None:
        self.ops = sorted(set(self.ops) & set(covered_ops(config)))
        if uncovered := uncovered_ops(config):
            self.notes.append(f"{config.path} also lists ops that the suite does not cover: {', '.join(uncovered)}")
        if not self.ops:
            raise InputError("; ".join([f"{config.path} lists none of the selected contrib ops", *self.notes]))

    def _keep_patterns(self) -> None:
        options = self._options
        if options.where or options.like or options.ops_config or options.profile == "real":
            raise InputError("--where, --like, --ops-config and --profile real are for single ops, not --suite fusions")
        self.ops = [op for op in self.ops if op in PATTERNS]
        if not self.ops:
            raise InputError(f"no pattern fuses to the selected ops; --suite fusions has {', '.join(PATTERNS)}")

    def _keep_real_ops(self) -> None:
        if self._config:
            raise InputError(
                "--ops-config draws small cases of the listed types, so it does not go with --profile real"
            )
        self.ops = [op for op in self.ops if forms_of(op)]
        if not self.ops:
            real = ", ".join(op for op in GENERATORS if forms_of(op))
            raise InputError(f"no published architecture in the suite has the selected ops; --profile real has {real}")

    def begin(self, remote: bool = False, of_a_model: bool = False) -> Run:
        """Checks all that could stop the run later, and returns the run's record without results.

        `remote` workers tell their own versions. For a run `of_a_model` the listed release is not fetched ahead, since
        a model that is right does not need it.
        """
        options = self._options
        check_engine()
        self._subsets.check()
        if options.suite != "fusions" and not (of_a_model or remote):
            for name in (name for name, backend in self.backends.items() if backend.rewrites):
                raise InputError(
                    f"{name} is an offline optimiser, and single ops give it nothing to fuse; "
                    "use `opconform run --suite fusions`"
                )
        self.notes += [*self.left_out, *self._warnings(), *self._subsets.notes()]
        for backend in self.backends.values():
            if isinstance(backend, PromisedBackend) and not remote:
                backend.fetch_full_build()  # here, since pytest hides what a judging process prints
        self.notes += [] if remote else self._notes_on_builds(eager=not of_a_model)
        for backend in () if remote or of_a_model else self.backends.values():
            self._examine(backend)
        return Run(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            complete=False,
            shard=options.shard,
            seed=options.seed,
            settings={
                "ops": self.ops,
                **(
                    {"fuzz": True} if options.fuzz_until else {"examples": options.examples, "profile": options.profile}
                ),
                **({"suite": options.suite} if options.suite != "ops" else {}),
                **({"where": options.where} if options.where else {}),
                **({"like": Path(options.like).name} if options.like else {}),
                **({"no_shrink": True} if options.no_shrink else {}),
                "case_timeout": options.case_timeout,
                **({"ops_config": self._config.path.name} if self._config else {}),
                **({"strict": True} if options.strict else {}),
                **({"left_out": self.left_out} if self.left_out else {}),
                "no_known": options.no_known,
                "known": [str(path) for path in self._own_known],
            },
            **this_machine(),
            architectures=nodes_by_architecture() if options.suite == "ops" and not of_a_model else {},
            backends={
                name: BackendInfo(
                    one.spec.kind,
                    "" if remote else one.version,
                    without_secrets(one.spec.settings),
                    one.spec.precision,
                    str(one.spec.adapter) if Path(name).absolute() == one.spec.adapter else "",
                    self.lacks.get(name, []),
                    _adapter_digest(one.spec),
                    without_secrets(one.spec.written_environment),
                )
                for name, one in self.backends.items()
            },
        )

    def _learns_limits(self, backend: Backend) -> bool:
        return self._options.suite == "ops" and not self._config and has_unknown_limits(backend.spec)

    def _examine(self, backend: Backend) -> None:
        """Stops the run if a new runtime fails on everything, and otherwise probes for its missing features.

        A reduced build is not examined, since it may well lack Add.
        """
        if self._config or backend.rewrites or not has_unknown_limits(backend.spec):
            return
        prober = Prober(backend)
        check_sanity(backend, prober, self.ops if self._options.suite == "ops" else [])
        if self._learns_limits(backend):
            stated = {feature for table in self._stated if table.is_about(backend.spec) for feature in table.lacks}
            self.lacks[backend.spec.name] = [accepted_if_stated(lack, stated, backend.spec) for lack in prober.lacks()]
        backend.restart()

    def _limits(self, backend: Backend) -> Limits | None:
        if not self._learns_limits(backend):
            return None
        if backend.spec.name not in self.lacks:
            self._examine(backend)
        is_held = backend.spec.is_built_in and _can_be_held_to_its_list(backend)
        trades = {text for table in self._stated if table.is_about(backend.spec) for text in table.trades}
        backend.presumes_trades = not backend.trades
        return Limits(backend.spec, self.lacks[backend.spec.name], trades, is_held and not self._options.no_known)

    def known_for(self, backend: Backend, any_suite: bool = False) -> list[KnownFinding]:
        """The known findings that apply to this backend, its version and its processor."""
        kind, features = backend.spec.kind, backend.features
        names = names_of(backend.spec)
        of_suite = (entry for entry in self._known if any_suite or entry.suite == self._options.suite)
        known = [entry for entry in of_suite if backend.spec.is_built_in or not entry.built_in]
        own = [entry for entry in known if entry.backend in names and entry.applies_to(backend.version, features)]
        borrowed = [] if kind in VARIANTS else borrowed_by(kind, known)
        if _can_be_held_to_its_list(backend):
            return own + borrowed
        # Without the listed release to compare with, only an error's message can show that this build shares its fault.
        by_message = (entry.errors_alone() for entry in borrowed if entry.error and not entry.takes_any_error)
        return [*(entry for entry in own if not entry.built_in), *by_message]

    def witnesses(self, backend: Backend, with_limits: bool = False) -> Witnesses:
        if backend.spec.name not in self._witnesses:
            limits = self._limits(backend) if with_limits else None
            self._witnesses[backend.spec.name] = Witnesses(backend, self.known_for(backend), limits)
        return self._witnesses[backend.spec.name]

    def others(self, backend: Backend) -> list[Backend]:
        return [other for other in self.backends.values() if other is not backend]

    def draw(self, subsets: Sequence[Conditions], op: str, seed: int, count: int) -> Iterable[Drawn]:
        if not subsets:
            return ()
        if self._options.suite == "fusions":
            return draw_graphs(op, seed, count)
        if self._config:
            return promised_cases(self._config, op, seed, count, subsets)
        return draw_profile(self._options.profile, op, seed, count, subsets)

    def judge(
        self,
        op: str,
        backend_name: str,
        announce: Callable[[str], None] = lambda text: None,
        share: float = 1.0,
        watch: CellWatch | None = None,
    ) -> CellResult:
        """Judges one op on one backend. In fuzzing, it gets this `share` of the time that is left."""
        options, backend, subsets = self._options, self.backends[backend_name], self._subsets.of(op)
        judge = CellJudge(op, backend, self.witnesses(backend, with_limits=True), subsets, announce, watch)
        if options.fuzz_until and subsets:
            deadline = time.time() + share * (options.fuzz_until - time.time())
            fuzz(judge, subsets, options.seed, deadline, Path(options.out), backend_name)
        else:
            judge.judge(self.draw(subsets, op, options.seed, options.examples))
            if options.suite == "ops" and options.profile != "real" and not self._config:
                judge.judge_further(options.seed)
        for cases in self._to_retry.get(op, ()):
            judge.retry(cases)
        examples = 0 if options.fuzz_until else options.examples
        result = judge.result(self.others(backend), not options.no_shrink, examples)
        if options.suite == "fusions":
            result.cell.near_misses = NearMisses(*covered(op, options.seed, sum(result.cell.counts.values())))
        elif result.cell.judged:
            settled = judge.disproved | {one.known for one in result.findings if one.known}
            result.cell.also_known = faults_not_shown(op, backend, self._known, settled)
        if options.keep_outputs:
            result.files |= judge.kept.files(op, backend_name)
        return result

    @property
    def specs(self) -> list[BackendSpec]:
        return [backend.spec for backend in self.backends.values()]

    def close(self) -> None:
        for backend in self.backends.values():
            backend.close()
