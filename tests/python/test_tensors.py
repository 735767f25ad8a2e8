"""Layouts, types and shapes of inputs, good and bad."""

import copy
import gc
import time
import weakref

import pytest
import torch
from support import (
    assert_means_the_same,
    assert_really_fused,
    assert_same,
    conv_bn_relu,
    fused_copy,
    images,
    norms_in_pytorch,
    randomized,
    small_network,
    state_after_step,
    step,
    weighted_sum,
)
from torch import nn

import twinfuse
from twinfuse.torch import _race, _region, _session, report

LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat(1, 2, 2, 1)[:, ::2, 1::2],
    "broadcast": lambda x: x[:, :, :1].expand(x.shape),
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(4, 16, 16, 3).permute(0, 3, 1, 2).copy_(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_values(layout, device):
    model, x = small_network().to(device), LAYOUTS[layout](images(device))
    assert_same(step(fused_copy(model), x), step(model, x))


def test_the_gradient_of_a_plain_sum(device):
    model, x = small_network()[:2].to(device), images(device)
    fused = fused_copy(model)
    for each in (model, fused):
        each(x).sum().backward()
    assert_same(state_after_step(fused), state_after_step(model))


def test_a_negated_view(device):
    model, x = small_network().to(device), torch.complex(images(device), images(device)).conj().imag
    assert x.is_neg()
    assert_same(step(fused_copy(model), x), step(model, x))


GRADIENT_SOURCES = {
    "negated view": lambda y: (torch.complex(torch.ones_like(y), y).conj() * (1 + 2j)).real,
    "zeros without memory": torch.sgn,
}


@pytest.mark.parametrize("kind", GRADIENT_SOURCES)
def test_gradients_whose_memory_is_not_their_values(kind, device):
    model, x = small_network()[0][:3].to(device), images(device)
    fused, after = fused_copy(model), GRADIENT_SOURCES[kind]
    assert_same(*(step(each, x, forward=lambda x, each=each: after(each(x))) for each in (fused, model)))
    assert not report(fused).fallbacks


def test_a_sparse_gradient():
    model, x = small_network()[0], images()
    fused, dy = fused_copy(model), images(size=8, channels=8).relu()
    fused(x).backward(dy.to_sparse())
    model(x).backward(dy)
    assert_same(state_after_step(fused), state_after_step(model))


def test_batched_gradients_are_a_clear_error():
    with pytest.raises(twinfuse.Error, match="vectorize=True.*unfuse"):
        torch.autograd.functional.jacobian(fused_copy(small_network()), images(), vectorize=True)


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("inputs", [torch.contiguous_format, torch.channels_last])
def test_results_have_pytorchs_layout(weights, inputs, device):
    model = small_network()[:2].to(device, memory_format=weights)
    x = images(device).contiguous(memory_format=inputs)
    fused = fused_copy(model)
    y = fused(x)
    assert y.stride() == model(x).stride()
    # Autograd would otherwise copy each gradient into its parameter's layout.
    gradients = torch.autograd.grad(y.sum(), list(fused.parameters()))
    assert [each.stride() for each in gradients] == [each.stride() for each in fused.parameters()]


def test_an_output_without_a_relu_may_be_changed_in_place(device):
    model, x = randomized(nn.Sequential(*conv_bn_relu(3, 3)[:2])).to(device), images(device)
    fused = fused_copy(model)
    assert_same(*(step(each, x, forward=lambda x, each=each: each(x).add_(x)) for each in (fused, model)))


def test_a_weight_changed_before_backward_is_an_error():
    fused = fused_copy(small_network())
    loss = fused(images()).sum()
    with torch.no_grad():
        fused[0][0].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_so_is_a_weight_that_is_no_parameter():
    fused, weight = fused_copy(small_network()), torch.randn(8, 3, 3, 3)
    loss = torch.func.functional_call(fused, {"0.0.weight": weight}, images().requires_grad_()).sum()
    weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_empty_batch(device):
    model, x = small_network()[:2].to(device), images(device, n=0)
    fused = fused_copy(model)
    results = step(fused, x)
    assert results["outputs"]["y"].shape == (0, 32, 4, 4)
    assert not any(each.any() for each in results["gradients"].values())
    assert torch.equal(fused[0][1].running_var, model[0][1].running_var)


def test_a_nan_shows(device):
    x = images(device)
    x[0, 0, 0, 0] = torch.nan
    assert fused_copy(small_network().to(device))(x).isnan().all()


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 4, 8, 8), (3, 8, 8)])
def test_a_bad_shape_gets_pytorchs_error_and_the_next_call_is_fused(shape, device):
    model, x = small_network().to(device), torch.randn(shape, device=device)
    fused, errors = fused_copy(model), []
    for each in (fused, model):
        with pytest.raises((RuntimeError, ValueError)) as raised:
            each(x)
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]
    assert norms_in_pytorch(lambda: fused(images(device))) == 0
    assert len(report(fused).fused) == 7


def test_a_backend_for_another_device_falls_back(device, caplog):
    backend = "legacy" if device.type == "cpu" else "reference"
    fused = assert_means_the_same(small_network().to(device), images(device), backend=backend)
    assert "cannot run on tensors on" in report(fused).fallbacks["0.0"]
    assert "0.0 ran in PyTorch" in caplog.text


def test_a_tensor_of_two_billion_elements_is_left_to_pytorch(monkeypatch):
    """PyTorch's convolution would need 8 GiB for it, so being called is its whole part."""

    class CalledError(Exception):
        pass

    def called(*_):
        raise CalledError

    monkeypatch.setattr(_region.Region, "_fall_back", called)
    fused = fused_copy(nn.Sequential(*conv_bn_relu(3, 64)))
    with pytest.raises(CalledError):
        fused(torch.zeros(()).expand(32, 3, 1024, 1024))
    assert "2147483647" in report(fused).fallbacks["0"].replace(",", "").replace("2^31 - 1", "2147483647")


def test_one_image_from_a_permuted_array_gets_pytorchs_strides(device):
    model = nn.Sequential(*conv_bn_relu(3)).to(device)
    x = torch.rand(8, 8, 3, device=device).permute(2, 0, 1).unsqueeze(0)
    assert fused_copy(model)(x).stride() == model(x).stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("bias", [False, True])
def test_without_autocast_the_inputs_type_decides(dtype, bias):
    model, x = small_network()[:2], images().to(dtype)
    model[0][0] = nn.Conv2d(3, 8, 3, bias=bias)
    fused, wide = fused_copy(model), copy.deepcopy(model).double()
    y, exact = fused(x), wide(x.double())
    assert y.dtype == dtype and (y - exact).norm() < max(8 * torch.finfo(dtype).eps, 1e-12) * exact.norm()
    torch.testing.assert_close(fused[0][1].running_mean, wide[0][1].running_mean.float(), atol=1e-3, rtol=0)
    assert_really_fused(fused)


def test_a_region_that_is_slower_is_left_alone(monkeypatch):
    """The timing is real, but for a handicap on one side."""
    monkeypatch.setattr(_race, "is_due", lambda session, device: session.options.tune)
    for slow_side, tune, fused_norms in (("_run", True, 0), ("_fall_back", True, 7), ("_run", False, 7)):
        with monkeypatch.context() as patch:
            run = getattr(_region.Region, slow_side)
            patch.setattr(_region.Region, slow_side, lambda *a, run=run: (time.sleep(0.3), run(*a))[1])
            found = report(assert_means_the_same(small_network(), images(), steps=2, tune=tune))
        assert found.fused_norms == fused_norms
        assert all("in PyTorch; tune=False fuses it" in each for each in found.left_alone.values())


@pytest.mark.parametrize(("bandwidth", "timed_sides"), [(1.0, 1), (1e30, 2)])
def test_pytorch_is_timed_only_if_its_memory_traffic_leaves_it_a_chance(
    bandwidth, timed_sides, monkeypatch, device
):
    monkeypatch.setattr(_race, "is_due", lambda session, device: True)
    monkeypatch.setattr(_race, "_bandwidth", lambda device: bandwidth)
    timed = []
    monkeypatch.setattr(_race, "seconds", lambda run, leaves: (timed.append(run), 1e-3)[1])
    assert_really_fused(assert_means_the_same(small_network()[0].to(device), images(device), steps=2))
    assert len(timed) == timed_sides


def test_memory_traffic_counts_both_passes_but_no_view(monkeypatch):
    monkeypatch.setattr(_race, "_bandwidth", lambda device: 4000.0)
    x = torch.ones(1000, requires_grad=True)
    assert _race.seconds_in_memory(lambda inputs: [inputs[0].view(10, 100).relu()], [x]) == 2 + 3


def test_plans_are_bounded_and_a_pending_backward_keeps_its_own(monkeypatch, device):
    monkeypatch.setattr(_session, "MOST_PLANS", 2)
    model, x = small_network().to(device).eval(), images(device)
    fused = fused_copy(model)
    loss = weighted_sum(fused(x))
    plans = [weakref.ref(each) for each in fused[0]._twinfuse_session.latest_plans().values()]
    for size in range(8, 11):
        fused(images(device, size=size))
    assert all(each() for each in plans)
    loss.backward()
    weighted_sum(model(x)).backward()
    assert_same(state_after_step(fused), state_after_step(model))
    del loss
    assert not any(each() for each in plans)


def test_a_shape_is_planned_once():
    fused = fused_copy(small_network())
    seen = set()
    for n in (4, 3, 4, 3):
        fused(images(n=n))
        seen.update(fused[0]._twinfuse_session.latest_plans().values())
    assert len(seen) == 2 * len(report(fused).plans)


def test_a_model_that_is_dropped_frees_its_context():
    fused = fused_copy(small_network(), check_every=1)
    step(fused, images())
    context = weakref.ref(*fused[0]._twinfuse_session.contexts())
    del fused
    gc.collect()
    assert context() is None
