"""What the modules of one fuse() call share: options, contexts, plans, and when to check."""

import itertools
import threading
import weakref
from collections import OrderedDict
from dataclasses import asdict, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinfuse import _abi
from twinfuse._errors import Error, InvalidArgumentError
from twinfuse._handles import Context, Layer, Plan, logger
from twinfuse._spec import Spec, at_or_below, label
from twinfuse.torch._memory import DTYPES, Allocator
from twinfuse.torch._options import Options

MOST_PLANS = 1024

_serial_numbers = itertools.count()
_sessions: "weakref.WeakValueDictionary[str, Session]" = weakref.WeakValueDictionary()


class Job(NamedTuple):
    """All of a call but its tensors."""

    specs: tuple[Spec, ...]
    backward: bool
    input_gradient: bool
    frozen_bn_gradients: bool
    channels_last: bool  # The output's layout.


class _PlanKey(NamedTuple):
    job: Job
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    tf32: bool
    deterministic: bool


def _allows_tf32() -> bool:
    # Once a program has used the newer switch, reading the older one can fail.
    convolutions = getattr(torch.backends.cudnn, "conv", None)
    if convolutions is None:
        return bool(torch.backends.cudnn.allow_tf32)
    return bool(convolutions.fp32_precision == "tf32")


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.token = f"session{next(_serial_numbers)}"  # Stands for it in compiled graphs.
        self.fallbacks: dict[str, str] = {}  # By path, why a call ran in PyTorch.
        self._lock = threading.RLock()
        self._contexts: dict[tuple[torch.device, bool, bool], Context] = {}
        self._plans: OrderedDict[_PlanKey, Plan] = OrderedDict()  # The latest used is last.
        self._captured: set[Plan] = set()  # Nothing tells when a CUDA graph is destroyed.
        self._calls_until_check: dict[str, int] = {}
        _sessions[self.token] = self

    @staticmethod
    def find(token: str) -> "Session":
        return _sessions[token]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the options, and plans anew."""
        defaults = asdict(Options())
        chosen = {name: value for name, value in asdict(self.options).items() if value != defaults[name]}
        return restore_session, (chosen, self is DEFAULT_SESSION)

    def contexts(self) -> list[Context]:
        with self._lock:
            return list(self._contexts.values())

    def latest_plans(self) -> dict[str, Plan]:
        """By the path of their first layer."""
        with self._lock:
            return {label(key.job.specs): plan for key, plan in self._plans.items()}

    def note_fallback(self, path: str, reason: str) -> None:
        if self.fallbacks.get(path) != reason:
            self.fallbacks[path] = reason
            logger.warning("%s ran in PyTorch, unfused: %s.", path or "The model", reason)

    def prepare(self, job: Job, x: Tensor) -> tuple[Plan, bool]:
        """The plan for a forward call, and whether to check that call and its backward."""
        device = x.device
        capturing = is_capturing(device)
        tf32 = x.is_cuda and x.dtype == torch.float32 and _allows_tf32()
        deterministic = x.is_cuda and (
            torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
        )
        key = _PlanKey(job, x.shape, x.dtype, device, tf32, deterministic)
        with self._lock:
            plan = self._plans.get(key)
            if plan is None or (self.options.on_mismatch == "ban" and plan.outdated()):
                if capturing:
                    raise InvalidArgumentError(
                        f"{label(job.specs) or 'The layer'} has no plan for an input of shape "
                        f"{list(x.shape)} in this mode, and cannot make one while a CUDA graph is "
                        "captured. Run the same step once before the capture."
                    )
                plan = self._plans[key] = self._make_plan(key)
            self._plans.move_to_end(key)
            if len(self._plans) > MOST_PLANS:
                self._plans.popitem(last=False)
            if capturing:
                self._captured.add(plan)
            return plan, self.options.check_every > 0 and not capturing and self._check_due(label(job.specs))

    def _check_due(self, path: str) -> bool:
        every = self.options.check_every
        left = self._calls_until_check.get(path, 0)
        # A forward inside backward is activation checkpointing's repeat of the latest call.
        if torch._C._current_graph_task_id() != -1:
            return left == every - 1
        self._calls_until_check[path] = (left - 1) % every
        return left == 0

    def _make_plan(self, key: _PlanKey) -> Plan:
        job = key.job
        layer = Layer.sequence(job.specs, job.backward)
        n, _, h, w = key.shape
        options = _abi.PlanOptions(
            n=n,
            h=h,
            w=w,
            dtype=DTYPES[key.dtype],
            input_gradient=job.input_gradient,
            frozen_bn_gradients=job.frozen_bn_gradients,
            tf32=key.tf32,
            overlap_weight_gradients=True,
        )
        return Plan(self._context(key.device, key.deterministic, self._is_faulty(job, layer)), layer, options)

    def _is_faulty(self, job: Job, layer: Layer) -> bool:
        """A context with a planted fault refuses the layers that it does not lie in."""
        if self.options.plant_fault is None:
            return False
        if self.options.plant_fault.startswith("border-row"):
            targets = layer.convolutions()
        else:
            targets = [path for path, _ in layer.norms()]
        return any(at_or_below(path, self.options.fault_path) for path in targets)

    def _context(self, device: torch.device, deterministic: bool, faulty: bool) -> Context:
        key = (device, deterministic, faulty)
        if key in self._contexts:
            return self._contexts[key]
        on_gpu, backend = device.type == "cuda", self.options.backend
        if backend != "auto" and on_gpu == (backend == "reference"):
            raise InvalidArgumentError(
                f"The {backend} backend cannot run on tensors on {device}. "
                "Move the model, or fuse it with backend='auto'."
            )
        options = self.options.for_context(device.index if on_gpu else None, deterministic, faulty)
        context = Context(options, Allocator(device))
        if on_gpu and not context.info().on_gpu:
            message = f"The tensors are on {device}, but twinfuse can only use the {context.describe()}."
            raise Error(message, "unavailable")
        self._contexts[key] = context
        return context


# For layers that fuse() has not seen.
DEFAULT_SESSION = Session(Options())


def restore_session(options: dict[str, Any], is_default: bool) -> Session:
    """Pickles name this function and its module."""
    if unknown := options.keys() - {each.name for each in fields(Options)}:
        names = ", ".join(sorted(unknown))
        raise InvalidArgumentError(f"The model was fused with {names}, which needs a later twinfuse.")
    return DEFAULT_SESSION if is_default else Session(Options(**options))
