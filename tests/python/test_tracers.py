"""Tracers, TorchScript and function transforms on a fused model."""

import pytest
import torch
from support import (
    OLDEST,
    fused_copy,
    images,
    small_network,
    small_timm,
)
from torch.fx.experimental.proxy_tensor import make_fx

import twinfuse
from twinfuse.torch import report, unfuse


def nodes_of(recorded):
    return recorded.graph.nodes if isinstance(recorded, torch.fx.GraphModule) else []


TRACERS = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "jit": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "make_fx": lambda model, x: make_fx(model)(x),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_record_plain_pytorch(tracer):
    if ("export" in tracer and OLDEST) or (tracer == "jit" and not hasattr(torch.jit, "trace")):
        pytest.skip("Not with this version of PyTorch.")
    model = small_timm().eval()
    fused, x = fused_copy(model), images(size=32)
    recorded = TRACERS[tracer](fused, images(size=32))
    torch.testing.assert_close(recorded(x), model(x))
    assert "twinfuse" not in "".join(str(getattr(node, "target", "")) for node in nodes_of(recorded))
    assert not report(fused).plans


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This PyTorch has no TorchScript.")
def test_scripting_is_a_clear_error():
    fused = fused_copy(small_network())
    with pytest.raises(twinfuse.Error, match="torch.jit.script cannot.*unfuse"):
        torch.jit.script(fused)
    torch.jit.script(unfuse(fused))


def test_function_transforms_run_in_pytorch():
    model, x = small_network().eval(), images()
    gradients = [
        torch.func.grad(lambda x, each=each: each(x).sum())(x) for each in (fused_copy(model), model)
    ]
    torch.testing.assert_close(*gradients)
