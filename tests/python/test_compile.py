"""Inside torch.compile. fullgraph=True makes any graph break an error."""

import copy
import importlib.metadata
import pickle

import pytest
import timm
import torch
import torchvision
from support import (
    OLDEST,
    assert_really_fused,
    assert_same,
    fused_copy,
    images,
    small_network,
    small_timm,
    step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import twinfuse
import twinfuse.torch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles(model, batches, autocast=None, backend="aot_eager", fuse_options=None, **options):
    eager, fused = fused_copy(model), fused_copy(model, **fuse_options or {})
    compiled = torch.compile(fused, fullgraph=True, backend=backend, **options)
    for inputs in batches:
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        assert_same(
            step(fused, *inputs, autocast=autocast, forward=compiled), step(eager, *inputs, autocast=autocast)
        )
    assert_really_fused(fused)
    return fused


def test_inductor_trains_and_checks(device):
    batches = [images(device), images(device)]
    fused = assert_compiles(
        small_network().to(device), batches, backend="inductor", fuse_options={"check_every": 1}
    )
    checked = fused_copy(small_network().to(device), check_every=1)
    step(checked, batches[0])
    assert (
        twinfuse.torch.report(fused).checks.comparisons
        == 2 * twinfuse.torch.report(checked).checks.comparisons
    )


def test_autocast(device):
    assert_compiles(small_network()[:2].to(device), [images(device)], torch.bfloat16)


def test_changing_shapes_compile_once(device):
    """All sizes are even, since PyTorch traces a max pool again for odd ones."""
    with torch._dynamo.config.patch(recompile_limit=1):
        batches = [images(device, n=n, size=size) for n, size in ((4, 16), (5, 22), (6, 18))]
        assert_compiles(small_network().to(device), batches, dynamic=True)


def small_backbone():
    network = torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1] * 4, norm_layer=torchvision.ops.FrozenBatchNorm2d
    )
    return torchvision.models._utils.IntermediateLayerGetter(network, {"relu": "a", "layer2": "b"})


def partly_fusable():
    model = small_network()
    model[1][0].relu = nn.Tanh()
    model[1][1].conv2 = nn.Sequential(model[1][1].conv2, timm.layers.EcaModule(8))
    model[0][1] = nn.BatchNorm2d(8, affine=False)
    return model


MODELS = {
    "torchvision": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4),
    "timm": small_timm,
    "backbone": small_backbone,
    "partly fusable": partly_fusable,
}


@pytest.mark.parametrize("name", MODELS)
def test_whole_models(name):
    assert_compiles(MODELS[name](), [images(size=32)])


def test_layers():
    layers = twinfuse.torch
    assert_compiles(layers.ConvBn(3, 3, 1, relu=True), [(images(), images())])
    model = nn.Sequential(layers.BasicBlock(3, 8), layers.MaxPool(2), layers.GlobalAvgPool(), nn.Flatten())
    assert_compiles(model.extend([layers.LayerNorm(8), layers.Linear(8, 2)]), [images()])


def test_eval_without_gradients(device):
    model, x = small_network().to(device).eval(), images(device)
    fused = fused_copy(model)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(fused, fullgraph=True, backend="aot_eager")(x), model(x))
    assert_really_fused(fused)


def test_a_change_to_a_module_compiles_again():
    model, x = small_network()[:1], images()
    fused = fused_copy(model)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for name, value in (("eps", 1e-5), ("eps", 0.5), ("momentum", 0.9), ("training", False)):
        for each in (model, fused):
            setattr(each[0][1], name, value)
        assert_same(step(fused, x, forward=compiled), step(model, x))


def test_a_hook_added_after_fusing_is_compiled_too():
    model, x = small_network(), images()
    fused = fused_copy(model)
    for each in (model, fused):
        each[1][0].bn1.register_forward_hook(lambda module, inputs, y: y * 2)
    assert_same(
        step(fused, x, forward=torch.compile(fused, fullgraph=True, backend="aot_eager")), step(model, x)
    )


@pytest.mark.skipif(OLDEST, reason="It updates them twice, also unfused.")
def test_activation_checkpointing_updates_the_statistics_once():
    model, x = small_network(), images()
    fused = fused_copy(model)
    compiled = torch.compile(
        lambda x: checkpoint(fused, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_same(step(fused, x, forward=compiled), step(model, x))
    assert_really_fused(fused)


def test_a_copy_of_the_saved_buffer_is_a_clear_error():
    compiled = torch.compile(fused_copy(small_network()), fullgraph=True, backend="aot_eager")
    x = images()
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
        y = compiled(x)
    with pytest.raises(twinfuse.Error, match="has been copied"):
        y.sum().backward()


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_as_a_backend_it_needs_no_call_of_fuse(options, device):
    model = partly_fusable().to(device)
    ours = copy.deepcopy(model)
    compiled = torch.compile(ours, backend=twinfuse.torch.backend, fullgraph=True, **options)
    for n, size in ((4, 16), (4, 16), (4, 16), (5, 21))[: 4 if "dynamic" in options else 3]:
        x = images(device, n=n, size=size)
        for each in (ours, model):
            each.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(ours, x, forward=compiled), step(model, x))
    assert twinfuse.torch.report(ours).fused_norms == 7
    assert b"twinfuse" not in pickle.dumps(ours)


def test_a_recorded_saved_buffer_is_known_by_its_memory(monkeypatch):
    """As Inductor's CUDA graphs hand it to backward."""

    pool = []

    def rebuilt(tensor):
        pool.append(storage := tensor.untyped_storage())
        same = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), tensor.device, storage.nbytes()
        )
        return tensor.new_empty(0).set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())

    model, x = small_network(), images()
    fused = fused_copy(model)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same(step(fused, x, forward=compiled), step(model, x))
    monkeypatch.setattr(twinfuse.torch._launch, "is_capturing", lambda device: True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, rebuilt):
        results = step(fused, x, forward=compiled)
    assert_same(results, step(model, x))


@pytest.mark.parametrize("backend", ["inductor", twinfuse.torch.backend], ids=["inductor", "ours"])
def test_reduce_overhead_can_record_a_shape_long_after_its_first_call(backend, monkeypatch):
    monkeypatch.setattr(twinfuse.torch._session, "MOST_PLANS", 1)
    model = small_network()[0].eval()
    compiled = torch.compile(fused_copy(model), backend=backend, mode="reduce-overhead", dynamic=True)
    first, second = images(n=4), images(n=6)
    with torch.no_grad():
        for x in (first, second):
            compiled(x)
        monkeypatch.setattr(twinfuse.torch._launch, "is_capturing", lambda device: True)
        torch.testing.assert_close(compiled(first), model(first))


@pytest.mark.parametrize("check_every", [0, 1])
def test_reduce_overhead_replays_the_regions_unless_they_are_checked(check_every, cuda, monkeypatch):
    model, calls, launch = small_network().to(cuda), [], twinfuse.torch._launch._launch
    monkeypatch.setattr(twinfuse.torch._launch, "_launch", lambda *a, **k: calls.append(launch(*a, **k)))
    fused = fused_copy(model, check_every=check_every)
    compiled = torch.compile(fused, backend=twinfuse.torch.backend, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        calls.clear()
        x = images(cuda)
        for each in (fused, model):
            each.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(fused, x, forward=compiled), step(model, x))
    assert_really_fused(fused)
    assert bool(calls) == bool(check_every)


def test_the_backend_has_a_name_once_it_is_installed():
    try:
        importlib.metadata.distribution("twinfuse")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("twinfuse is not installed.")
    model = small_network()
    torch.compile(model, backend="twinfuse")(images())
    assert twinfuse.torch.report(model).fused_norms == 7


def test_an_unfused_neighbour_stays_unfused():
    model, x = small_network(), images()
    twinfuse.torch.fuse(model[1])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(x)
    assert list(twinfuse.torch.report(model).left_alone) == ["0.1"]


def test_a_tensor_of_two_billion_elements_is_compiled_unfused():
    graphs, model = [], fused_copy(small_network()[0])
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or (lambda *_: [None]))
    compiled(torch.zeros(()).expand(256, 3, 1024, 1024))
    assert "batch_norm" in graphs[0].code
    assert "2^31" in twinfuse.torch.report(model).left_alone["1"]


def test_a_region_that_cannot_be_planned_is_compiled_unfused(monkeypatch):
    monkeypatch.setattr(twinfuse.torch._memory.Allocator, "allocate", lambda self, size: None)
    model, x = small_network()[0], images()
    fused = fused_copy(model)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same(step(fused, x, forward=compiled), step(model, x))
    assert "no room" in twinfuse.torch.report(fused).left_alone["1"]
