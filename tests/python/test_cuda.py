"""What only a GPU has: streams, CUDA graphs, cuDNN and its backends."""

import re
from pathlib import Path

import pytest
import torch
from support import (
    assert_means_the_same,
    assert_really_fused,
    assert_same,
    fused_copy,
    images,
    small_network,
    state_after_step,
    step,
)

from twinfuse.torch import report


@pytest.mark.parametrize("backend", ["auto", "legacy", "graph"])
def test_each_backend_passes_the_check(backend, cuda):
    fused = fused_copy(small_network().to(cuda), backend=backend, check_every=1)
    step(fused, images(cuda, n=16, size=32), autocast=torch.float16)
    found = report(fused)
    assert found.checks.comparisons > 0 == found.checks.mismatches
    assert all(f"backend {backend} on" in plan for plan in found.plans.values())


def test_it_uses_pytorchs_cudnn(cuda):
    fused = fused_copy(small_network().to(cuda))
    fused(images(cuda))
    minor, patch = divmod(torch.backends.cudnn.version() % 10000, 100)
    assert f"cuDNN 9.{minor}.{patch}" in report(fused).devices[0]
    assert len(set(re.findall(r"\S+/libcudnn\.so\S*", Path("/proc/self/maps").read_text()))) == 1


def test_it_runs_on_the_current_stream(cuda):
    model, x = small_network().to(cuda), images(cuda)
    fused, late = fused_copy(model), torch.zeros_like(x)
    for each in (model, fused):
        step(each, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        results = step(fused, late.copy_(x))
    torch.cuda.synchronize()
    assert_same(results, step(model, x))


def test_a_step_replays_from_a_cuda_graph(cuda):
    model, x = small_network().to(cuda), images(cuda)
    fused = fused_copy(model, check_every=1)

    def take_step(network):
        network.zero_grad()
        network(x).square().sum().backward()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        take_step(fused)
    torch.cuda.synchronize()
    take_step(model)
    with torch.cuda.graph(graph, stream=stream):
        take_step(fused)
    for _ in range(2):
        x.normal_()
        graph.replay()
        take_step(model)
    assert_really_fused(fused)
    assert_same(state_after_step(fused), state_after_step(model))


def test_a_shape_that_is_new_in_a_capture_runs_in_pytorch(cuda):
    model = small_network().to(cuda).eval()
    fused, x = fused_copy(model), images(cuda, n=5)
    with torch.no_grad():
        wanted = model(x)
        for n in (2, 3):
            fused(images(cuda, n=n))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fused(x)
    graph.replay()
    torch.testing.assert_close(y, wanted)
    assert "once before the capture" in report(fused).fallbacks["0.0"]


def test_f64_on_a_gpu_runs_in_pytorch(cuda):
    fused = assert_means_the_same(small_network().to(cuda).double(), images(cuda).double())
    assert "f64 only on the CPU" in report(fused).fallbacks["0.0"]


def test_bf16_without_tensor_cores_runs_in_pytorch(cuda, monkeypatch):
    fused, x = fused_copy(small_network().to(cuda).bfloat16()), images(cuda).bfloat16()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    fused(x)
    assert "use f16" in report(fused).fallbacks["0.0"]


@pytest.mark.timed_choice
def test_timing_against_pytorch_changes_no_result(cuda):
    assert_means_the_same(small_network().to(cuda), images(cuda), steps=2)


def test_an_input_on_another_device_gets_pytorchs_error(cuda):
    with pytest.raises(RuntimeError, match="Input type|same device"):
        fused_copy(small_network().to(cuda))(images("cpu"))


def test_deterministic_algorithms_give_the_same_bits(cuda, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, x = small_network()[:2].to(cuda), images(cuda, n=16, size=32)
    torch.testing.assert_close(
        *(step(fused_copy(model), x, autocast=torch.float16) for _ in range(2)), rtol=0, atol=0
    )
