"""What is fused in a model, what runs, and what the checks found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from twinfuse.torch import _private
from twinfuse.torch._forwards import HAS_HOOKS, Forward
from twinfuse.torch._fuse import require_module
from twinfuse.torch._owners import path_of, session_of
from twinfuse.torch._session import DEFAULT_SESSION, Session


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

    fused: dict[str, str]  # For each batch norm, what it is fused with.
    left_alone: dict[str, str]  # Why.
    fallbacks: dict[str, str]  # Fused modules with a call that ran in PyTorch, and the latest reason.
    devices: tuple[str, ...]
    plans: dict[str, str]  # The latest plan that starts there: what runs, and why the rest was refused.
    checks: Checks
    norms: int = 0  # The model's batch norms.
    fused_norms: int = 0

    def __str__(self) -> str:
        share = f" ({100 * self.fused_norms // self.norms}%)" if self.norms else ""
        lines = [f"Fused: {self.fused_norms} of {self.norms} batch norms{share}"]
        lines += [f"  {count} x {what}" for what, count in Counter(self.fused.values()).items()]
        for title, reasons in (("Left alone", self.left_alone), ("Ran in PyTorch", self.fallbacks)):
            if reasons:
                lines.append(f"{title}: {len(reasons)}")
                lines += _by_reason(reasons)
        lines += [f"twinfuse on {device}" for device in self.devices]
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


def _by_reason(reasons: dict[str, str]) -> list[str]:
    paths: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        paths.setdefault(reason, []).append(path or "the model")
    return [
        f"  {', '.join(each[:3])}{f' and {len(each) - 3} more' if len(each) > 3 else ''}: {reason}"
        for reason, each in paths.items()
    ]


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


def _fate(module: nn.Module, session: Session | None) -> tuple[bool, str]:
    """Whether it is fused, and with what or why not."""
    ledger = (session or DEFAULT_SESSION).ledger
    if session is not None and not session.options.selects(path_of(module)):
        return False, "the options include and exclude leave it out"
    if session is not None and _private.has_statistics(module) and _private.has_hooks(module):
        return False, HAS_HOOKS
    fate = ledger.fate(module, path_of(module))
    if fate.fused_with or fate.why_not:
        return bool(fate.fused_with), fate.fused_with or fate.why_not
    if session is None:
        return False, "neither fuse() nor the backend of torch.compile has seen it"
    if not isinstance(vars(module).get("forward"), Forward):
        return False, "its forward has been replaced by one that Dynamo does not capture"
    if session.is_default or not ledger.has_run:
        return True, "not called yet, and so only expected to be fused"
    return False, "it has not been called, or only inside something like an autograd.Function"


def report(model: nn.Module) -> Report:
    """Describes the model as its calls so far have found it."""
    require_module(model)
    fused: dict[str, str] = {}
    left_alone: dict[str, str] = {}
    sessions: dict[Session, None] = {}
    norms = {path for path, module in model.named_modules() if _private.has_statistics(module)}
    for path, module in model.named_modules():
        session = session_of(module)
        if path in norms or getattr(module, "_twinfuse_normless", False):
            is_fused, words = _fate(module, session)
            (fused if is_fused else left_alone)[path] = words
            session = session or (DEFAULT_SESSION if is_fused else None)
        if session is not None:
            sessions[session] = None
    contexts = [context for session in sessions for context in session.contexts()]
    return Report(
        fused=fused,
        left_alone=left_alone,
        fallbacks={path: reason for session in sessions for path, reason in session.ledger.fallbacks.items()},
        devices=tuple(dict.fromkeys(context.describe() for context in contexts)),
        plans={path: plan.report() for each in sessions for path, plan in each.latest_plans().items()},
        checks=_add_up([context.checks() for context in contexts]),
        norms=len(norms),
        fused_norms=len(norms & fused.keys()),
    )
