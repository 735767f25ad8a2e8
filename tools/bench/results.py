"""What compare.py has measured, as tables and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields

from cases import CHECK_EVERY, CONTENDERS, PEERS, RIVALS, SCALING, Case, Measurement
from programs import to_measurement

GIB = 2**30


@dataclass(frozen=True)
class Comparison:
    name: str
    case: Case
    # Both by contender.
    measurements: dict[str, Measurement] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def fastest_peer(self) -> str | None:
        peers = (peer for peer in PEERS if peer in self.measurements)
        return min(peers, key=lambda peer: self.measurements[peer].ms_per_step, default=None)

    def ratios(self) -> dict[str, float]:
        """The fastest peer's step time over each backend's and peer's: above 1 is faster than that peer."""
        peer = self.fastest_peer()
        return {
            contender: self.measurements[peer].ms_per_step / each.ms_per_step
            for contender, each in self.measurements.items()
            if peer and contender in RIVALS
        }

    def check_cost(self) -> float | None:
        """The share by which checking lengthens the mean step."""
        if not {"auto", "checked"} <= self.measurements.keys():
            return None
        return self.measurements["checked"].ms_per_step / self.measurements["auto"].ms_per_step - 1


def to_json(comparisons: Sequence[Comparison]) -> str:
    records = [
        {
            "case": each.name,
            **asdict(each.case),
            "measurements": {contender: asdict(one) for contender, one in each.measurements.items()},
            "failures": each.failures,
            "fastest_peer": each.fastest_peer(),
            "ratios": each.ratios(),
            "check_cost": each.check_cost(),
        }
        for each in comparisons
    ]
    return json.dumps(records, indent=2) + "\n"


def from_json(text: str) -> list[Comparison]:
    """Raises ValueError unless to_json could have written `text`."""
    try:
        return [
            Comparison(
                str(record["case"]),
                Case(**{key.name: record[key.name] for key in fields(Case)}),
                {contender: to_measurement(one) for contender, one in record["measurements"].items()},
                record["failures"],
            )
            for record in json.loads(text)
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError("It does not hold results of compare.py") from error


def steps_table(comparisons: Sequence[Comparison]) -> list[str]:
    rows = [["case", "", "ms a step", "ratio", "peak GiB", "start-up s", "cache"]]
    for each in comparisons:
        ratios = each.ratios()
        for i, (contender, one) in enumerate(each.measurements.items()):
            rows.append(
                [
                    each.name if i == 0 else "",
                    CONTENDERS[contender],
                    f"{one.ms_per_step:.2f}",
                    f"{ratios[contender]:.2f}x" if contender in ratios else "",
                    f"{one.peak_bytes / GIB:.2f}",
                    f"{one.startup_seconds:.1f}",
                    "warm" if one.warm_cache else "empty",
                ]
            )
    return ["{:<22}{:<20}{:>10}{:>8}{:>10}{:>12}  {}".format(*row) for row in rows]


def scaling_table(comparisons: Sequence[Comparison]) -> list[str]:
    """Time and memory grow no faster than the batch where neither column rises."""
    points = {
        each.case.batch: each.measurements["auto"]
        for each in comparisons
        if each.name in SCALING and "auto" in each.measurements
    }
    if len(points) < 2:
        return []
    return [
        "twinfuse on ResNet-50 in f16:",
        f"{'batch':>6}{'us an image':>14}{'MiB an image':>14}",
        *(
            f"{batch:>6}{1000 * one.ms_per_step / batch:>14.1f}{one.peak_bytes / 2**20 / batch:>14.2f}"
            for batch, one in sorted(points.items())
        ),
    ]


def notes(each: Comparison) -> list[str]:
    lines = []
    if peer := each.fastest_peer():
        lines.append(f"a ratio is the step time of the fastest peer, {CONTENDERS[peer]}, over the row's.")
    if checked := each.measurements.get("checked"):
        cost = each.check_cost()
        lines.append(
            ("" if cost is None else f"--check-every {CHECK_EVERY} costs {cost:.1%}. ")
            + f"A checked step takes {checked.ms_per_checked_step:.0f} ms, "
            f"the first {checked.first_check_seconds:.1f} s. {checked.checks} comparisons, "
            f"{checked.skipped_checks} skipped, {checked.mismatches} mismatches."
        )
    lines += [
        f"{CONTENDERS[contender]} skipped the optimizer on an overflow "
        f"in {one.skipped_steps} of its timed steps."
        for contender, one in each.measurements.items()
        if one.skipped_steps
    ]
    lines += [f"{CONTENDERS[contender]} is missing. {why}" for contender, why in each.failures.items()]
    return [f"{each.name}: {line}" for line in lines]


def report(comparisons: Sequence[Comparison]) -> str:
    devices = dict.fromkeys(one.device for each in comparisons for one in each.measurements.values())
    parts = [
        list(devices),
        steps_table(comparisons) if devices else [],
        scaling_table(comparisons),
        [line for each in comparisons for line in notes(each)],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)
