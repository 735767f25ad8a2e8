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
from twinfuse._handles import Context, Plan
from twinfuse._paths import at_or_below
from twinfuse.torch import _launch, _private
from twinfuse.torch._job import Job
from twinfuse.torch._ledger import Ledger
from twinfuse.torch._memory import DTYPES, Allocator
from twinfuse.torch._nodes import Refusal, require
from twinfuse.torch._options import Options

MOST_PLANS = 128

_serial_numbers = itertools.count()
_sessions: "weakref.WeakValueDictionary[str, Session]" = weakref.WeakValueDictionary()


class _PlanKey(NamedTuple):
    job: Job
    shape: torch.Size
    device: torch.device
    tf32: bool
    deterministic: bool


def _allows_tf32() -> bool:
    # Once a program has used the newer switch, reading the older one can fail.
    convolutions = getattr(torch.backends.cudnn, "conv", None)
    if convolutions is None:
        return bool(torch.backends.cudnn.allow_tf32)
    return bool(convolutions.fp32_precision == "tf32")


def is_deterministic() -> bool:
    return bool(torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)


class Session:
    def __init__(self, options: Options, is_default: bool = False) -> None:
        self.options, self.is_default = options, is_default
        self.token = f"session{next(_serial_numbers)}"  # Stands for it in compiled graphs.
        self.ledger = Ledger(by_path=not is_default)
        self.captures_of_slices: dict[object, Any] = {}  # By their children.
        # Compiled forwards that are in a CUDA graph, by their key, x's shape and the saved buffer's address.
        self.recorded: dict[tuple[str, tuple[int, ...], int], _launch.Origin] = {}
        self._lock = threading.RLock()
        self._contexts: dict[tuple[torch.device, bool, bool], Context] = {}
        self._plans: OrderedDict[_PlanKey, Plan | str] = OrderedDict()  # Or why not. The latest used is last.
        self._kept: dict[_PlanKey, Plan] = {}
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
        return restore_session, (chosen, self.is_default)

    def contexts(self) -> list[Context]:
        with self._lock:
            return list(self._contexts.values())

    def latest_plans(self) -> dict[str, Plan]:
        """By the path of their first layer."""
        with self._lock:
            return {key.job.label: plan for key, plan in self._plans.items() if isinstance(plan, Plan)}

    def plan(self, job: Job, x: Tensor, keep: bool = False) -> Plan:
        """Raises Refusal for what only PyTorch can run. `keep` if the call may be captured much later."""
        device = x.device
        tf32 = x.is_cuda and job.dtype == torch.float32 and _allows_tf32()
        key = _PlanKey(job, x.shape, device, tf32, x.is_cuda and is_deterministic())
        with self._lock:
            plan = self._kept.get(key) or self._plans.get(key)
            if plan is None or (
                self.options.on_mismatch == "ban" and isinstance(plan, Plan) and plan.outdated()
            ):
                require(
                    not _launch.is_capturing(device),
                    "it cannot be planned while a CUDA graph is captured; "
                    "run the same step once before the capture",
                )
                plan = self._make_plan(key)
            if keep and isinstance(plan, Plan):
                self._kept[key] = plan
            self._plans[key] = plan
            self._plans.move_to_end(key)
            if len(self._plans) > MOST_PLANS:
                self._plans.popitem(last=False)
        if isinstance(plan, str):
            raise Refusal(plan)
        return plan

    def origin(self, plan: Plan, job: Job, device: torch.device) -> _launch.Origin:
        """Counts a forward call, and decides whether to check it and its backward."""
        with self._lock:
            capturing = _launch.is_capturing(device)
            if capturing:
                self._captured.add(plan)
            return _launch.Origin(
                plan, job, self.options.check_every > 0 and not capturing and self._check_due(job.label)
            )

    def _check_due(self, path: str) -> bool:
        every = self.options.check_every
        left = self._calls_until_check.get(path, 0)
        # A forward inside backward is activation checkpointing's repeat of the latest call.
        if _private.in_backward():
            return left == every - 1
        self._calls_until_check[path] = (left - 1) % every
        return left == 0

    def _require_device(self, job: Job, device: torch.device) -> None:
        on_gpu, backend = device.type == "cuda", self.options.backend
        require(
            backend == "auto" or on_gpu != (backend == "reference"),
            f"the {backend} backend cannot run on tensors on {device}; "
            "move the model, or fuse it with backend='auto'",
        )
        if not on_gpu:
            return
        require(job.dtype != torch.float64, "twinfuse runs f64 only on the CPU")
        require(
            job.dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0),
            "this GPU has no tensor cores for bf16; use f16",
        )
        try:
            context = self._context(device, is_deterministic(), self._is_faulty(job))
        except Error as error:
            raise Refusal(_clause(error)) from None
        require(context.info().on_gpu, f"twinfuse can only use the {context.describe()}")

    def _make_plan(self, key: _PlanKey) -> Plan | str:
        job = key.job
        n, _, h, w = (*key.shape, 1, 1)[:4]
        options = _abi.PlanOptions(
            n=n,
            h=h,
            w=w,
            dtype=DTYPES[job.dtype],
            input_gradient=job.backward and job.inputs[0].gradient,
            frozen_bn_gradients=job.frozen_bn_gradients,
            tf32=key.tf32,
            overlap_weight_gradients=True,
        )
        if job.group is not None:
            options.all_reduce = _launch.all_reduce_hook(job.group)
        try:
            self._require_device(job, key.device)
            return Plan(
                self._context(key.device, key.deterministic, self._is_faulty(job)), job.layer(), options
            )
        except Refusal as refusal:
            return str(refusal)
        except Error as error:
            if error.code == "out_of_memory":  # There may be room next time.
                raise Refusal(_clause(error)) from None
            if error.code == "device":  # PyTorch could not go on either.
                raise
            return _clause(error)

    def _is_faulty(self, job: Job) -> bool:
        """A context with a planted fault refuses the layers that it does not lie in."""
        if self.options.plant_fault is None:
            return False
        targets = job.convolutions if self.options.plant_fault.startswith("border-row") else job.norms
        return any(at_or_below(path, self.options.fault_path) for path in targets)

    def _context(self, device: torch.device, deterministic: bool, faulty: bool) -> Context:
        key = (device, deterministic, faulty)
        with self._lock:
            if key not in self._contexts:
                options = self.options.for_context(device.index if device.type == "cuda" else None, *key[1:])
                self._contexts[key] = Context(options, Allocator(device))
            return self._contexts[key]


def _clause(error: Error) -> str:
    return f"the library refuses its region: {str(error).rstrip('.')}"


# For layers that fuse() has not seen.
DEFAULT_SESSION = Session(Options(), is_default=True)


def restore_session(options: dict[str, Any], is_default: bool) -> Session:
    """Pickles name this function and its module."""
    if unknown := options.keys() - {each.name for each in fields(Options)}:
        names = ", ".join(sorted(unknown))
        raise InvalidArgumentError(f"The model was fused with {names}, which needs a later twinfuse.")
    return DEFAULT_SESSION if is_default else Session(Options(**options))
