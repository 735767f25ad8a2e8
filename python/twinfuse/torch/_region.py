"""A region in a graph that runs eagerly. Each call goes to twinfuse, or to PyTorch with a reason."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinfuse.torch import _eager, _private, _race
from twinfuse.torch._job import Job
from twinfuse.torch._memory import layout
from twinfuse.torch._nodes import Refusal
from twinfuse.torch._outline import Outline
from twinfuse.torch._session import Session


def narrowed(job: Job, tensors: Sequence[Tensor]) -> list[Tensor]:
    """With the inputs in the job's type, as autocast would have them."""
    count = len(job.inputs)
    inputs = [
        each if each.dtype == job.dtype else each.to(job.dtype, memory_format=layout(each.dim() == 4))
        for each in tensors[:count]
    ]
    return [*inputs, *tensors[count:]]


class Region:
    __name__ = "twinfuse_region"  # In the graph's code.

    def __init__(self, outline: Outline) -> None:
        # Dynamo's caches may outlive the model, and must not keep its plans.
        self._token = outline.session.token
        self._job, self._job_without_backward = outline.job, outline.job.without_backward()
        self._in_pytorch = outline.in_pytorch()
        self._fates = outline.record()
        self._prepared = _eager.Prepared()
        self._races = outline.job.backward and outline.job.group is None and bool(outline.job.norms)
        self._is_slower = False

    def __call__(self, tensors: Sequence[Tensor], outside: Sequence[Any]) -> Sequence[Tensor]:
        if self._is_slower:
            return self._fall_back(outside)
        session = Session.find(self._token)
        job = self._job if torch.is_grad_enabled() else self._job_without_backward
        try:
            if reason := _private.interception():
                raise Refusal(reason)
            plan = session.plan(job, tensors[0])
        except Refusal as refusal:
            session.ledger.note_fallback(job.label, str(refusal))
            return self._fall_back(outside)
        if self._races and job.backward and _race.is_due(session, tensors[0].device):
            self._races = False
            if reason := _race.lost(plan, job, tensors, outside, self._run, self._fall_back):
                self._is_slower = True
                for fate in self._fates:
                    fate.fused_with, fate.why_not = "", reason
                return self._fall_back(outside)
        return self._run(session.origin(plan, job, tensors[0].device), tensors)

    def _run(self, origin: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return _eager.run(origin, self._prepared, narrowed(origin.job, tensors))

    def _fall_back(self, outside: Sequence[Any]) -> list[Tensor]:
        return [each if each.dim() == 4 else each[:, :, None, None] for each in self._in_pytorch(*outside)]


def replace(outline: Outline) -> None:
    outline.replace(Region(outline), outline.outside())
