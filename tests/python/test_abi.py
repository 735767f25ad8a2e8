"""The ctypes declarations against twinfuse.h, as a C compiler reads it."""

import ctypes
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import twinfuse
from twinfuse import _abi, _handles
from twinfuse.torch import _memory

INCLUDE = Path(__file__).parents[2] / "include"
STRUCTS = {
    "twinfuse" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name): kind
    for name, kind in vars(_abi).items()
    if isinstance(kind, type) and hasattr(kind, "_fields_")
}


def evaluate_in_c(expressions, folder, declarations=""):
    lines = "".join(f'printf("%.17g\\n", (double)({each}));' for each in expressions)
    source = f"#include <stdio.h>\n#include <twinfuse/twinfuse.h>\nint main(void) {{{declarations}{lines}}}"
    compiler = [os.environ.get("CC", "cc"), "-xc", "-", "-I", INCLUDE, "-o", folder / "program"]
    subprocess.run(compiler, input=source, text=True, check=True)
    values = subprocess.check_output([folder / "program"], text=True).split()
    return dict(zip(expressions, map(float, values), strict=True))


def test_structs_and_constants_are_the_headers(tmp_path):
    assert len(STRUCTS) == 8
    ours = {
        f"TWINFUSE_{name}": value
        for name, value in vars(_abi).items()
        if re.fullmatch("[A-Z]\\w*", name) and type(value) is int
    }
    for name, kind in STRUCTS.items():
        ours[f"sizeof({name})"] = ctypes.sizeof(kind)
        for member, _ in kind._fields_:
            ours[f"offsetof({name}, {member})"] = getattr(kind, member).offset
            ours[f"sizeof((({name}*)0)->{member})"] = getattr(kind, member).size
    assert evaluate_in_c(list(ours), tmp_path) == ours


def test_a_packed_view_is_a_twinfuse_tensor():
    x = torch.zeros(2, 3, 4, 5, dtype=torch.bfloat16)
    assert _memory.VIEW.size == ctypes.sizeof(_abi.Tensor)
    view = _abi.Tensor.from_buffer_copy(_memory.activation_view(x))
    assert (view.data, view.dtype, view.rank, view.strided) == (x.data_ptr(), _abi.BF16, 4, 1)
    assert (list(view.shape), list(view.strides)) == ([2, 4, 5, 3], [60, 5, 1, 20])


def test_a_status_becomes_an_error_that_can_cross_processes():
    with pytest.raises(twinfuse.InvalidArgumentError, match="in_channels is 0") as raised:
        _handles.Layer(0, [])
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.code, str(copy)) == (raised.type, "invalid_argument", str(raised.value))


def test_ctrl_c_waits_until_callbacks_are_over():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    finished = []
    with pytest.raises(KeyboardInterrupt), _handles.calling_back():
        signal.raise_signal(signal.SIGINT)
        finished.append(True)
    assert finished


def test_the_allocator_aligns_and_says_when_there_is_no_room(device):
    allocator = _memory.Allocator(device)
    assert [allocator.allocate(size) % 256 for size in (1, 100, 1000)] == [0, 0, 0]
    assert allocator.allocate(2**60) is None


def test_importing_loads_neither_pytorch_nor_a_cuda_library():
    script = "import twinfuse; print(open('/proc/self/maps').read())"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "libtwinfuse" in loaded
    assert not re.search("libcud|libcublas|libtorch", loaded)


def test_a_missing_library_is_named(tmp_path):
    environment = os.environ | {"TWINFUSE_LIBRARY": str(tmp_path / "absent.so")}
    done = subprocess.run(
        [sys.executable, "-c", "import twinfuse"], env=environment, capture_output=True, text=True
    )
    assert re.search("ImportError: .*absent.so", done.stderr)
