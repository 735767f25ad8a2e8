"""PyTorch's tensors and allocator, in the form that the C interface takes."""

import array
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from twinfuse import _abi

DTYPES = {
    torch.float16: _abi.F16,
    torch.bfloat16: _abi.BF16,
    torch.float32: _abi.F32,
    torch.float64: _abi.F64,
}
_ALIGNMENT = 256

# twinfuse_tensor. A call has one for each parameter and gradient, and packing beats a ctypes struct.
VIEW = struct.Struct("Pii4q4qi4x")
NOT_GIVEN = bytes(VIEW.size)
_UNUSED = (0, 0, 0, 0)


class Allocator:
    """Lends the library its scratch for tuning and checks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lent: dict[int, Tensor] = {}

    def allocate(self, size: int) -> int | None:
        try:
            block = new_bytes(size + _ALIGNMENT, self._device)
        except (RuntimeError, MemoryError, TypeError):  # The last is for a size beyond 63 bits.
            return None
        address = block.data_ptr() + -block.data_ptr() % _ALIGNMENT
        self._lent[address] = block
        return address

    def release(self, address: int) -> None:
        del self._lent[address]


def new_bytes(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def is_channels_last(tensor: Tensor) -> bool:
    """False for a shape whose two layouts are one."""
    return tensor.dim() == 4 and bool(
        tensor.stride(1) == 1 and tensor.shape[1] != 1 and tensor.stride(3) != 1
    )


def _is_dense(activation: Tensor) -> bool:
    return activation.is_contiguous(memory_format=layout(activation.dim() == 4))


def is_used_in_place(activation: Tensor) -> bool:
    return _is_dense(activation) and activation.data_ptr() % 16 == 0


def activation_view(tensor: Tensor | None) -> bytes:
    """Turns [N, C, H, W] or [N, C] into [N, H, W, C]."""
    if tensor is None:
        return NOT_GIVEN
    n, c, h, w = (*tensor.shape, 1, 1)[:4]
    sn, sc, sh, sw = (*tensor.stride(), 1, 1)[:4]
    strided = not _is_dense(tensor)
    return VIEW.pack(tensor.data_ptr(), DTYPES[tensor.dtype], 4, n, h, w, c, sn, sh, sw, sc, strided)


def parameter_view(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return NOT_GIVEN
    strides = tensor.stride()
    if strides == (1,):  # As most are.
        return VIEW.pack(tensor.data_ptr(), DTYPES[tensor.dtype], 1, tensor.numel(), 0, 0, 0, 1, 0, 0, 0, 0)
    shape, rank = tensor.shape, len(strides)
    rest = _UNUSED[rank:]
    # The library validates a view more quickly if it is written just as the plan has it.
    if rank == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        _, c, r, s = shape
        strides = (c * r * s, 1, s * c, c)
    strided = rank == 4 or not tensor.is_contiguous()
    return VIEW.pack(tensor.data_ptr(), DTYPES[tensor.dtype], rank, *shape, *rest, *strides, *rest, strided)


class Views:
    """For a list of parameters or gradients that is the same in each call but for its addresses."""

    def __init__(self) -> None:
        self._packed = array.array("Q")

    def of(self, tensors: Sequence[Tensor | None]) -> "array.array[int]":
        if not self._packed:
            self._packed = array.array("Q", b"".join(map(parameter_view, tensors)))
        views = self._packed[:]
        views[:: VIEW.size // views.itemsize] = array.array(
            "Q", [0 if each is None else each.data_ptr() for each in tensors]
        )
        return views
