"""What is fused in a model, what runs, and what the checks found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from twinfuse.torch._session import Session
from twinfuse.torch._site import Fusable
from twinfuse.torch._survey import require_module, survey


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """Two runs of one op that differ by more than rounding. A value that is not finite is None."""

    layer: str  # The module's path.
    op: str
    tensor: str
    index: tuple[int, ...]  # Of the worst element, in the order N, H, W, C.
    backend: str
    value: float | None
    other_backend: str
    other_value: float | None
    culprit: str  # The backend that f64 puts in the wrong, or "both". Empty for a whole block.
    replay_file: str


@dataclass(frozen=True, kw_only=True)
class Checks:
    """Totals over the checked calls."""

    comparisons: int
    mismatches: int
    skipped: int
    range_warnings: int
    pairs: dict[tuple[str, str], int]  # Comparisons, by the backend that ran and the other one.
    first_mismatches: tuple[Mismatch, ...]
    regions: int = 0  # Passes through a block that were compared with its plain schedule.
    out_of_range: int = 0  # Second runs that failed outside their range, for which f64 stood in.


@dataclass(frozen=True, kw_only=True)
class Report:
    """The keys of the dictionaries are module paths. Printing it gives all but the plans."""

    fused: dict[str, str]  # What each is.
    left_alone: dict[str, str]  # Why.
    fallbacks: dict[str, str]  # Fused modules with a call that ran in PyTorch, and the latest reason.
    devices: tuple[str, ...]
    plans: dict[str, str]  # The latest plan that starts there: what runs, and why the rest was refused.
    checks: Checks

    def __str__(self) -> str:
        lines = [f"twinfuse on {device}" for device in self.devices]
        lines.append(f"Fused: {len(self.fused)}")
        lines += [f"  {count} x {what}" for what, count in Counter(self.fused.values()).items()]
        for title, reasons in (("Left alone", self.left_alone), ("Ran in PyTorch", self.fallbacks)):
            if reasons:
                lines.append(f"{title}: {len(reasons)}")
                lines += [f"  {path or 'the model'}: {reason}" for path, reason in reasons.items()]
        checks = self.checks
        lines.append(
            f"Checks: {checks.comparisons} comparisons, {checks.mismatches} mismatches, "
            f"{checks.skipped} skipped, {checks.range_warnings} range warnings"
        )
        lines += [f"  {one} against {other}: {count}" for (one, other), count in checks.pairs.items()]
        if checks.regions:
            lines.append(f"  blocks against their plain schedules: {checks.regions}")
        lines += [
            f"  {each.layer}, {each.op}: {each.tensor}{list(each.index)} is {each.value} on {each.backend} "
            f"but {each.other_value} on {each.other_backend}"
            for each in checks.first_mismatches
        ]
        return "\n".join(lines)


def _add_up(summaries: Sequence[dict[str, Any]]) -> Checks:
    pairs: Counter[tuple[str, str]] = Counter()
    mismatches = []
    for summary in summaries:
        for pair in summary["pairs"]:
            pairs[pair["backend"], pair["other_backend"]] += pair["comparisons"]
        for each in summary["first_mismatches"]:
            each["index"] = tuple(each["index"])
            mismatches.append(Mismatch(**{field.name: each[field.name] for field in fields(Mismatch)}))
    totals = {
        name: sum(summary[name] for summary in summaries)
        for name in ("comparisons", "mismatches", "skipped", "range_warnings", "regions", "out_of_range")
    }
    return Checks(**totals, pairs=dict(pairs), first_mismatches=tuple(mismatches))


def report(model: nn.Module) -> Report:
    """Describes the model as it is now, so a hook that was added after fuse() shows too."""
    require_module(model)
    fused: dict[str, str] = {}
    left_alone: dict[str, str] = {}
    sessions: list[Session] = []
    for finding in survey(model):
        session = finding.module._twinfuse_session if isinstance(finding.module, Fusable) else None
        left_alone |= finding.left_alone
        if session is None:
            left_alone |= dict.fromkeys(finding.fused, "it can be fused, which takes a call of fuse()")
            continue
        fused |= finding.fused
        if session not in sessions:
            sessions.append(session)
    contexts = [context for session in sessions for context in session.contexts()]
    return Report(
        fused=fused,
        left_alone=left_alone,
        fallbacks={path: reason for session in sessions for path, reason in session.fallbacks.items()},
        devices=tuple(dict.fromkeys(context.describe() for context in contexts)),
        plans={path: plan.report() for each in sessions for path, plan in each.latest_plans().items()},
        checks=_add_up([context.checks() for context in contexts]),
    )
