"""One forward or backward call of a plan on tensors. Memory and the stream are PyTorch's."""

import array
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from twinfuse import _abi
from twinfuse._errors import Error
from twinfuse._handles import Plan, calling_back
from twinfuse.torch import _memory, _sync
from twinfuse.torch._job import Job

Tensors = Sequence[Tensor | None]


class Origin(NamedTuple):
    """Of a saved buffer, which only the plan that wrote it can read."""

    plan: Plan
    job: Job
    checked: bool


def origin_of(saved: Tensor) -> Origin | None:
    """None for a copy."""
    return getattr(saved.untyped_storage(), "twinfuse_origin", None)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


class _Exchange(threading.local):
    """Of the call that this thread is in."""

    buffers: tuple[Tensor, ...] = ()  # The workspace and the saved buffer. The sums may lie in either.
    error: BaseException | None = None


_exchange = _Exchange()


def _doubles_at(address: int, count: int) -> Tensor:
    for each in _exchange.buffers:
        storage = each.untyped_storage()
        start = address - storage.data_ptr()
        if 0 <= start <= storage.nbytes() - 8 * count:
            return each.new_empty(0, dtype=torch.float64).set_(storage, start // 8, (count,), (1,))
    raise Error("The sums for the other ranks lie outside of the call's memory.")


def all_reduce_hook(group: str) -> Callable[..., int]:
    def hook(_: int, address: int, count: int, stream: int) -> int:
        try:
            _sync.sum_over_ranks(_doubles_at(address, count), group)
        except BaseException as error:  # It cannot pass through the library.
            _exchange.error = error
            return 1
        return 0

    return _abi.AllReduce(hook)


def _run(function: Callable[..., int], origin: Origin, call: _abi.Call, *buffers: Tensor) -> None:
    call.check = origin.checked and not is_capturing(buffers[0].device)
    _exchange.buffers = buffers
    try:
        with calling_back() if call.check or origin.job.group is not None else contextlib.nullcontext():
            function(origin.plan.handle, call)
    except Error:
        error, _exchange.error = _exchange.error, None
        if error is None:
            raise
        raise error from None
    finally:
        _exchange.buffers = ()


def _launch(
    function: Callable[..., int],
    origin: Origin,
    activations: Sequence[Tensors],
    parameters: "array.array[int]",
    gradients: "array.array[int] | None",
    saved: Tensor,
    frugal: bool,
) -> None:
    """The activations are the inputs, the outputs, and then the gradients of each.

    A `frugal` call may overwrite the saved buffer, and so needs less workspace.
    """
    plan, device, step = origin.plan, saved.device, _memory.VIEW.size
    flat = [each for group in activations for each in group]
    in_place = all(each is None or _memory.is_used_in_place(each) for each in flat)
    # The allocator hands it on only to later work on this stream, which each call's side streams join.
    workspace_bytes = plan.workspace_bytes if in_place else plan.workspace_bytes_any_layout
    workspace = _memory.new_bytes(workspace_bytes - (plan.single_backward_saving if frugal else 0), device)
    views = array.array("Q", b"".join(map(_memory.activation_view, flat)))
    inputs, outputs = len(activations[0]), len(activations[1])
    x = views.buffer_info()[0]
    y = x + inputs * step
    call = _abi.Call(
        x=x,
        y=y,
        more_input_count=inputs - 1,
        more_inputs=x + step,
        more_output_count=outputs - 1,
        more_outputs=y + step,
        parameter_count=len(parameters) * parameters.itemsize // step,
        parameters=parameters.buffer_info()[0],
        saved=saved.data_ptr(),
        saved_bytes=saved.untyped_storage().nbytes() - saved.storage_offset(),
        workspace=workspace.data_ptr(),
        workspace_bytes=workspace.numel(),
        stream=torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None,
    )
    if gradients is not None:
        call.dx = dx = y + outputs * step
        call.dy = dy = dx + inputs * step
        call.more_input_gradients, call.more_output_gradients = dx + step, dy + step
        call.gradients, call.single_backward = gradients.buffer_info()[0], frugal
    _run(function, origin, call, workspace, saved)


def new_activation(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, channels_last: bool
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=_memory.layout(channels_last))


def forward(origin: Origin, tensors: Sequence[Tensor], views: _memory.Views) -> tuple[list[Tensor], Tensor]:
    """Returns the outputs and the saved buffer, and updates the running statistics."""
    job, device = origin.job, tensors[0].device
    outputs = [
        new_activation(shape, job.dtype, device, each.channels_last)
        for shape, each in zip(origin.plan.output_shapes, job.outputs, strict=True)
    ]
    saved = _memory.new_bytes(max(origin.plan.saved_bytes, 1), device)
    saved.untyped_storage().twinfuse_origin = origin  # type: ignore[attr-defined]
    count = len(job.inputs)
    _launch(
        _abi.library.twinfuse_forward,
        origin,
        (tensors[:count], outputs),
        views.of(tensors[count:]),
        None,
        saved,
        frugal=True,
    )
    return outputs, saved


def new_gradients(
    job: Job,
    shapes: Sequence[Sequence[int]],
    parameters: Sequence[Tensor],
    wanted: Sequence[bool],
    like: Tensor,
) -> list[Tensor | None]:
    """`wanted` and the result are for the inputs, which have these shapes, and then for the parameters."""
    return [
        *(
            new_activation(shape, job.dtype, like.device, len(shape) == 4) if want else None
            for shape, want in zip(shapes, wanted, strict=False)
        ),
        *(
            torch.empty_like(each) if want else None
            for each, want in zip(parameters, wanted[len(shapes) :], strict=True)
        ),
    ]


def backward(
    origin: Origin | None,
    inputs: Tensors,
    outputs: Tensors,
    output_gradients: Tensors,
    parameters: "array.array[int]",
    gradients: Tensors,
    saved: Tensor,
    views: _memory.Views,
    is_last: bool = False,
) -> None:
    """Writes the gradients of the inputs and then of the parameters, where they are not None.

    The last backward pass of a forward one may overwrite `saved`.
    """
    if origin is None:
        raise Error(
            "What a compiled forward saved for backward has been copied, as by hooks on saved tensors. "
            "Use such hooks without torch.compile.",
            "unsupported",
        )
    activations = (inputs, outputs, gradients[: len(inputs)], output_gradients)
    _launch(
        _abi.library.twinfuse_backward,
        origin,
        activations,
        parameters,
        views.of(gradients[len(inputs) :]),
        saved,
        frugal=is_last,
    )
