"""twinfuse.h for ctypes. Structs, members and constants have the header's names."""

import ctypes
import os
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from twinfuse._errors import error_for

PLAIN_TEXT, JSON = range(2)
F16, BF16, F32, F64 = range(4)
BACKEND_AUTO, BACKEND_LEGACY, BACKEND_GRAPH, BACKEND_REFERENCE = range(4)
MISMATCH_FAILS, MISMATCH_LOGS, MISMATCH_BANS = range(3)
LOG_INFO, LOG_WARNING = range(2)
FAULT_NONE, FAULT_BORDER_ROW, FAULT_BIASED_VARIANCE, FAULT_UNROUNDED_STATISTICS, FAULT_WRONG_WIRING = range(5)

Log = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p)
Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
Release = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
AllReduce = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_size_t, c_void_p)


def _members(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Tensor(Structure):
    _fields_ = [
        ("data", c_void_p),
        *_members(c_int32, "dtype rank"),
        *_members(c_int64 * 4, "shape strides"),
        ("strided", c_int32),
    ]


class Value(Structure):
    _fields_ = [("node", c_int64), ("stamp", ctypes.c_uint64), ("channels", c_int64)]


class _Growing(Structure):
    """Members that are not given are zero, which is not always the header's default."""

    def __init__(self, **members: object) -> None:
        super().__init__(size=ctypes.sizeof(self), **members)


class ContextOptions(_Growing):
    _fields_ = [
        ("size", c_size_t),
        *_members(c_int32, "backend device tune tf32 deterministic on_mismatch"),
        ("check_every", c_int64),
        *_members(c_char_p, "replay_directory cache_directory"),
        ("user", c_void_p),
        ("log", Log),
        ("allocate", Allocate),
        ("release", Release),
        ("fault_layer", c_char_p),
        ("fault", c_int64),
    ]


class ContextInfo(_Growing):
    _fields_ = [
        ("size", c_size_t),
        *_members(c_int32, "backend on_gpu"),
        *_members(c_size_t, "bytes peak_bytes"),
        *_members(c_int64, "comparisons mismatches skipped range_warnings"),
    ]


class PlanOptions(_Growing):
    _fields_ = [
        ("size", c_size_t),
        *_members(c_int64, "n h w"),
        *_members(c_int32, "dtype input_gradient frozen_bn_gradients single_backward tf32 retune"),
        ("overlap_weight_gradients", c_int64),
        ("all_reduce", AllReduce),
        ("user", c_void_p),
    ]


class PlanInfo(_Growing):
    _fields_ = [
        ("size", c_size_t),
        *_members(Tensor, "input output"),
        *_members(c_size_t, "saved_bytes workspace_bytes workspace_bytes_any_layout"),
        ("outdated", c_int64),
        *_members(c_size_t, "more_input_count more_output_count single_backward_saving"),
    ]


class TensorInfo(_Growing):
    _fields_ = [("size", c_size_t), ("name", c_char_p), ("tensor", Tensor), ("has_gradient", c_int64)]


class Call(_Growing):
    _fields_ = [
        ("size", c_size_t),
        *_members(c_void_p, "x z y dy dx dz"),
        ("parameter_count", c_size_t),
        *_members(c_void_p, "parameters gradients saved"),
        ("saved_bytes", c_size_t),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("stream", c_void_p),
        *_members(c_int32, "keep_running_statistics accumulate"),
        ("check", c_int64),
        *_members(c_void_p, "on_gradient user"),
        ("more_input_count", c_size_t),
        *_members(c_void_p, "more_inputs more_input_gradients"),
        ("more_output_count", c_size_t),
        *_members(c_void_p, "more_outputs more_output_gradients"),
        ("single_backward", c_int64),
    ]


_Result = POINTER(c_void_p)
# These return a status, which becomes an exception.
_FALLIBLE: dict[str, list[Any]] = {
    "context_create": [POINTER(ContextOptions), _Result],
    "context_get_info": [c_void_p, POINTER(ContextInfo)],
    "context_describe": [c_void_p, _Result],
    "check_report": [c_void_p, c_int32, _Result],
    "network_create": [c_int64, _Result, POINTER(Value)],
    "network_add": [c_void_p, c_char_p, c_void_p, c_size_t, c_void_p],
    "network_layer": [c_void_p, _Result],
    "plan_create": [c_void_p, c_void_p, POINTER(PlanOptions), _Result],
    "plan_get_info": [c_void_p, POINTER(PlanInfo)],
    "plan_get_more_output": [c_void_p, c_size_t, POINTER(TensorInfo)],
    "plan_report": [c_void_p, c_int32, _Result],
    "forward": [c_void_p, POINTER(Call)],
    "backward": [c_void_p, POINTER(Call)],
}
_INFALLIBLE: dict[str, tuple[Any, list[Any]]] = {
    "version": (c_char_p, []),
    "last_error": (c_char_p, []),
    "free_text": (None, [c_void_p]),
    "context_destroy": (None, [c_void_p]),
    "layer_destroy": (None, [c_void_p]),
    "plan_destroy": (None, [c_void_p]),
    "network_destroy": (None, [c_void_p]),
}


def _raise_on_failure(status: Any, *_: object) -> Any:
    if status != 0:
        raise error_for(status, library.twinfuse_last_error().decode(errors="replace"))
    return status


def _load() -> ctypes.CDLL:
    path = os.environ.get("TWINFUSE_LIBRARY") or str(Path(__file__).with_name("libtwinfuse.so"))
    signatures = _INFALLIBLE | {name: (c_int32, arguments) for name, arguments in _FALLIBLE.items()}
    try:
        loaded = ctypes.CDLL(path)
        for name, signature in signatures.items():
            function = getattr(loaded, f"twinfuse_{name}")
            function.restype, function.argtypes = signature
            if name in _FALLIBLE:
                function.errcheck = _raise_on_failure
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"twinfuse cannot load its library: {error}. Install the package with pip, "
            "or set TWINFUSE_LIBRARY to the path of a built libtwinfuse.so."
        ) from error
    return loaded


library = _load()
