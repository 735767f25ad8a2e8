"""Fused models among PyTorch's training tools."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from support import (
    assert_as_exact,
    assert_really_fused,
    assert_same,
    errors_against_f64,
    fused_copy,
    images,
    small_network,
    small_timm,
    state_after_step,
    step,
    weighted_sum,
)
from torch.utils.checkpoint import checkpoint

import twinfuse
from twinfuse.torch import _launch, fuse, report


def assert_same_after(action, model):
    fused = fused_copy(model)
    action(fused)
    action(model)
    assert_really_fused(fused)
    assert_same(state_after_step(fused), state_after_step(model))
    return fused


def test_an_optimizer_from_before_carries_on(device):
    plain, x = small_network().to(device), images(device)
    fused = copy.deepcopy(plain)
    for model in (plain, fused):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for number in range(3):
            if model is fused and number == 1:
                fuse(model)
            optimizer.zero_grad()
            weighted_sum(model(x)).backward()
            optimizer.step()
    assert_really_fused(fused)
    assert_same({"state": fused.state_dict()}, {"state": plain.state_dict()})
    assert fused[1][0].bn1.num_batches_tracked == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, device):
    model, x = small_network().to(device), images(device, n=16, size=32)
    assert_as_exact(errors_against_f64(model, [x], dtype))
    with torch.autocast(device.type, dtype):
        assert fused_copy(model)[0](x).dtype == dtype


def test_a_model_in_16_bits(device):
    model, x = small_network().to(device, torch.bfloat16), images(device, n=16, size=32).bfloat16()
    assert_as_exact(errors_against_f64(model, [x]))


def test_a_grad_scaler_skips_the_steps_that_overflow(device):
    model, x = fused_copy(small_network().to(device)), images(device)
    # Only the fused layers' own gradients can tell it of the overflow.
    weight = model[0][0].weight
    optimizer = torch.optim.SGD([weight], lr=0.1)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**24, backoff_factor=2.0**-20)
    moved = []
    for _ in range(2):
        before = weight.clone()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = weighted_sum(model(x))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(weight, before))
    assert moved == [False, True]
    assert weight.isfinite().all()


MODES = {
    "eval": lambda model: model.eval(),
    "one norm in eval": lambda model: model[1][1].bn2.eval(),
    "frozen norms": lambda model: [
        each.eval().requires_grad_(False) for each in model.modules() if hasattr(each, "running_var")
    ],
    "frozen convolution": lambda model: model[1][0].conv1.requires_grad_(False),
}


@pytest.mark.parametrize("mode", MODES)
def test_modes_that_are_set_after_fusing(mode, device):
    model, x = small_network().to(device), images(device)
    fused = fused_copy(model)
    for each in (model, fused):
        MODES[mode](each)
    assert_same(step(fused, x), step(model, x))
    assert_really_fused(fused)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(context, training, device):
    model, x = small_network().to(device).train(training), images(device)
    with context():
        fused = assert_same_after(lambda each: each(x), model)
        torch.testing.assert_close(fused(x), model(x))


def test_gradients_accumulate_over_batches_and_repeated_backward(device):
    first, second = images(device), images(device)

    def accumulate(model):
        loss = weighted_sum(model(first)) + weighted_sum(model(second))
        loss.backward(retain_graph=True)
        loss.backward()
        weighted_sum(model(first)).backward()

    assert_same_after(accumulate, small_network().to(device))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_only_a_last_backward_uses_the_saved_buffer_as_workspace(retain_graph, device, monkeypatch):
    x = images(device, n=16, size=32)  # With fewer pixels, one GPU kernel's scratch sets the workspace.
    loss = weighted_sum(fused_copy(small_network().to(device))(x))
    calls, run = [], _launch._run

    def note(function, origin, call, *buffers):
        calls.append((call.single_backward, origin.plan.single_backward_saving))
        run(function, origin, call, *buffers)

    monkeypatch.setattr(_launch, "_run", note)
    loss.backward(retain_graph=retain_graph)
    assert calls and all(single != retain_graph and saving > 0 for single, saving in calls)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failed_backward_is_repeated_only_if_nothing_ran(failure, device, monkeypatch):
    model, x = small_network().to(device), images(device).requires_grad_()
    y = fused_copy(model)(x)
    dy = torch.rand_like(y)
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(_launch, "backward", Mock(side_effect=failure))
        y.backward(dy)
    if failure is KeyboardInterrupt:
        with pytest.raises(twinfuse.Error, match="Run forward again"):
            y.backward(dy)
    else:
        torch.testing.assert_close(torch.autograd.grad(y, x, dy), torch.autograd.grad(model(x), x, dy))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    x = images(device).requires_grad_()
    assert_same_after(
        lambda model: weighted_sum(checkpoint(model, x, use_reentrant=reentrant)).backward(),
        small_network().to(device),
    )


def test_timms_own_checkpointing():
    model, x = small_timm().double(), images(size=64).double()
    model.set_grad_checkpointing()
    fused, saved = assert_same_after(lambda each: step(each, x), model), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        fused(x)
    # The stem alone keeps a saved buffer.
    assert sum(each.dtype == torch.uint8 for each in saved) == 1


def test_saved_tensors_can_be_offloaded(device):
    model, x = small_network().to(device), images(device)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: each.to("cpu", copy=True), lambda each: each.to(device)
    ):
        assert_same_after(lambda each: step(each, x), model)


def test_double_backward_is_a_clear_error(device):
    x = images(device).requires_grad_()
    y = fused_copy(small_network().to(device))(x)
    with pytest.raises(twinfuse.Error, match="no double backward.*unfuse"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_threads_share_a_model(device):
    model = small_network().to(device).eval()
    fused, batches = fused_copy(model), [images(device, n=n) for n in (2, 3, 2, 3)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fused, batches)), list(map(model, batches)))
    assert report(fused).plans
