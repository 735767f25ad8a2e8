"""The options of fuse(), validated."""

import os
from dataclasses import dataclass
from fnmatch import fnmatchcase

from twinfuse import _abi
from twinfuse._errors import InvalidArgumentError

BACKENDS = {
    "auto": _abi.BACKEND_AUTO,
    "legacy": _abi.BACKEND_LEGACY,
    "graph": _abi.BACKEND_GRAPH,
    "reference": _abi.BACKEND_REFERENCE,
}
_RESPONSES = {"stop": _abi.MISMATCH_FAILS, "log": _abi.MISMATCH_LOGS, "ban": _abi.MISMATCH_BANS}
_FAULTS = {
    "border-row": _abi.FAULT_BORDER_ROW,
    "biased-variance": _abi.FAULT_BIASED_VARIANCE,
    "unrounded-statistics": _abi.FAULT_UNROUNDED_STATISTICS,
    "wrong-wiring": _abi.FAULT_WRONG_WIRING,
}


def _require_one_of(name: str, value: object, choices: dict[str, int]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgumentError(f"The {name} {value!r} is unknown; use one of {', '.join(choices)}.")


def matches(path: str, pattern: str) -> bool:
    """Whether the pattern names that module or one above it."""
    return not pattern or fnmatchcase(f"{path}.", f"{pattern}.*")


@dataclass(frozen=True)
class Options:
    """Pickles hold these by name, so a name never changes and a new option has a default."""

    backend: str = "auto"
    check_every: int = 0
    on_mismatch: str = "stop"
    replay_dir: str | None = None
    tune: bool = True
    plant_fault: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require_one_of("backend", self.backend, BACKENDS)
        _require_one_of("response to a mismatch", self.on_mismatch, _RESPONSES)
        if self.plant_fault is not None:
            _require_one_of("fault", str(self.plant_fault).partition(":")[0], _FAULTS)
        if not isinstance(self.check_every, int) or self.check_every < 0:
            raise InvalidArgumentError(
                f"The option check_every is {self.check_every!r}; it must be a whole number, 0 or more."
            )

    def selects(self, path: str) -> bool:
        included = self.include is None or any(matches(path, each) for each in self.include)
        return included and not any(matches(path, each) for each in self.exclude)

    @property
    def fault_path(self) -> str:
        return (self.plant_fault or "").partition(":")[2]

    def for_context(self, gpu: int | None, deterministic: bool, faulty: bool) -> _abi.ContextOptions:
        return _abi.ContextOptions(
            backend=BACKENDS["reference" if gpu is None else self.backend],
            device=-1 if gpu is None else gpu,
            tune=bool(self.tune),
            deterministic=deterministic,
            on_mismatch=_RESPONSES[self.on_mismatch],
            replay_directory=os.fsencode(self.replay_dir or ""),
            fault=_FAULTS[self.plant_fault.partition(":")[0]] if faulty and self.plant_fault else 0,
            fault_layer=self.fault_path.encode(),
        )
