"""What fuse() takes and leaves, and that the model means the same either way."""

import copy
import inspect

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import (
    OLDEST,
    assert_means_the_same,
    assert_really_fused,
    assert_same,
    conv_bn_relu,
    fused_copy,
    hooked,
    images,
    norms_in_pytorch,
    randomized,
    small_network,
    small_timm,
    step,
)
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.resnet import BasicBlock, Bottleneck

import twinfuse
from twinfuse.torch import fuse, report, unfuse


def test_modules_parameters_and_keys_stay_and_unfuse_goes_back():
    model = torchvision.models.resnet18()

    def inventory():
        return [
            (name, id(each))
            for name, each in [*model.named_modules(), *model.state_dict(keep_vars=True).items()]
        ]

    def classes():
        return [(type(each), list(vars(each))) for each in model.modules()]

    before, classes_before = inventory(), classes()
    assert fuse(model) is model
    assert inventory() == before
    assert [type(each) for each in model.modules()] == [kind for kind, _ in classes_before]
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert len(report(model).fused) == 20 and not report(model).left_alone
    assert unfuse(fuse(model, check_every=5)) is model
    assert (inventory(), classes()) == (before, classes_before)
    assert not report(model).fused


def test_a_network_is_one_plan_and_the_report_leads_with_the_share(device):
    fused, x = assert_means_the_same(small_network().to(device), images(device)), images(device)
    found = report(fused)
    assert list(found.plans) == ["0.0"]
    assert str(found).startswith("Fused: 7 of 7 batch norms (100%)")
    assert found.fused["1.0.bn2"] == "conv + batch norm + add + relu"
    assert norms_in_pytorch(lambda: fused(x)) == 0


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({"include": "1.1"}, ["1.1.bn1", "1.1.bn2", "1.1.bn3", "1.1.downsample.1"]),
        ({"exclude": ["0", "1.1"]}, ["1.0.bn1", "1.0.bn2"]),
        ({"include": ["1"], "exclude": "*.bn?"}, ["1.1.downsample.1"]),
    ],
)
def test_include_and_exclude(options, taken):
    fused, x = assert_means_the_same(small_network(), images(), **options), images()
    assert list(report(fused).fused) == taken
    assert set(report(fused).left_alone.values()) == {"the options include and exclude leave it out"}
    assert norms_in_pytorch(lambda: fused(x)) == 7 - len(taken)
    assert list(report(copy.deepcopy(fused)).fused) == taken


SEQUENCES = {
    "no relu": lambda: conv_bn_relu()[:2],
    "in-place activation after it": lambda: [*conv_bn_relu()[:2], nn.SiLU(inplace=True)],
    "in-place dropout after a pool": lambda: [*conv_bn_relu(), nn.MaxPool2d(2), nn.Dropout(inplace=True)],
    "pool with ceil_mode": lambda: [*conv_bn_relu(), nn.MaxPool2d(2, ceil_mode=True)],
    "NumPy's integers": lambda: [*conv_bn_relu(stride=np.int64(2)), nn.MaxPool2d(np.int64(2))],
    "bias": lambda: conv_bn_relu(bias=True),
    "depthwise": lambda: conv_bn_relu(groups=8, stride=2),
    "dilated": lambda: conv_bn_relu(dilation=(2, 1), padding=(2, 0)),
    "valid": lambda: conv_bn_relu(padding="valid"),
    "same, even filter": lambda: [nn.Conv2d(8, 5, (2, 4), padding="same"), nn.BatchNorm2d(5, 1e-3, 0.3)],
    "the same modules twice": lambda: conv_bn_relu() * 2,
    "torchvision's": lambda: [torchvision.ops.Conv2dNormActivation(8, 8)],
    "grouped, dilated bottleneck": lambda: [Bottleneck(8, 2, groups=2, base_width=128, dilation=2)],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(name, device):
    if OLDEST and "NumPy" in name:
        pytest.skip("Its Dynamo cannot trace a max pool with them.")
    model = randomized(nn.Sequential(*SEQUENCES[name]())).to(device)
    assert_really_fused(assert_means_the_same(model, images(device, size=9, channels=8)))


class GatedBlock(BasicBlock):
    def forward(self, x):
        return super().forward(x) * x.sigmoid()


def changed(block, **children):
    for name, child in children.items():
        setattr(block, name, child)
    return block


def parametrized(block):
    nn.utils.parametrizations.weight_norm(block.conv1)
    return block


def sharing_a_norm(block):
    return changed(block, bn2=block.bn1)


def with_own_convolution(block):
    block.conv1._conv_forward = lambda x, weight, bias: x
    return block


TimmBlock = timm.models.resnet.BasicBlock
UNUSUAL_BLOCKS = {
    "squeeze-excite": lambda: TimmBlock(8, 8, attn_layer="se"),
    "attention that twinfuse lacks": lambda: TimmBlock(8, 8, attn_layer="eca"),
    "drop path": lambda: TimmBlock(8, 8, drop_path=timm.layers.DropPath(0.5)),
    "SiLU": lambda: TimmBlock(8, 8, act_layer=nn.SiLU),
    "hooked activation": lambda: hooked(BasicBlock(8, 8), "relu"),
    "hooked convolution": lambda: hooked(BasicBlock(8, 8), "conv2"),
    "parametrized convolution": lambda: parametrized(BasicBlock(8, 8)),
    "convolution of its own": lambda: with_own_convolution(BasicBlock(8, 8)),
    "group norm": lambda: BasicBlock(8, 8, norm_layer=lambda c: nn.GroupNorm(2, c)),
    "another eps": lambda: changed(BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, eps=0.1)),
    "no weights": lambda: changed(BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, affine=False)),
    "no statistics": lambda: changed(BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, track_running_stats=False)),
    "one norm twice": lambda: sharing_a_norm(BasicBlock(8, 8)),
    "reflected padding": lambda: nn.Sequential(*conv_bn_relu(padding_mode="reflect")),
    "forward of its own": lambda: GatedBlock(8, 8),
}


@pytest.mark.parametrize("name", UNUSUAL_BLOCKS)
def test_anything_unusual_costs_no_norm(name):
    model, x = (
        nn.Sequential(*conv_bn_relu(), UNUSUAL_BLOCKS[name](), *conv_bn_relu()),
        images(size=6, channels=8),
    )
    fused = assert_means_the_same(randomized(model), x)
    assert_really_fused(fused)
    assert norms_in_pytorch(lambda: fused(x)) == 0


def with_wrapped_forward(block):
    block.bn2.forward = torch.compiler.disable(block.bn2.forward)
    return block


LEFT_ALONE = {
    "it has hooks": lambda: hooked(BasicBlock(8, 8), "bn2"),
    "momentum is None": lambda: changed(BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, momentum=None)),
    "momentum is 2": lambda: changed(BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, momentum=2.0)),
    "forward has been replaced": lambda: with_wrapped_forward(BasicBlock(8, 8)),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_a_norm_that_is_left_alone_has_its_reason(reason):
    model, x = randomized(nn.Sequential(LEFT_ALONE[reason]())), images(size=6, channels=8)
    step(fuse(model), x)
    found = report(model)
    assert list(found.fused) == ["0.bn1"] and reason in found.left_alone["0.bn2"]
    assert norms_in_pytorch(lambda: model(x)) == 1


def test_a_method_beside_forward():
    model, x = small_timm().double(), images(size=64).double()
    fused = fused_copy(model)
    features = fused.forward_features(x)
    torch.testing.assert_close(features, model.forward_features(x))
    assert features.is_contiguous()
    assert_really_fused(fused)


PARTS = {
    "slices": lambda m: lambda x: m[1:](m[:1](x)),
    "slices within a block": lambda m: lambda x: m[1:](m[0][2:](m[0][:2](x))),
    "children one by one": lambda m: lambda x: m[1](m[0](x)),
    "a new Sequential": lambda m: nn.Sequential(*list(m.children())[:-1]),
}


@pytest.mark.parametrize("name", PARTS)
def test_parts_of_a_fused_model_are_fused(name):
    model, x = small_network(), images()
    fused = fused_copy(model)
    assert_same(*(step(each, x, forward=PARTS[name](each)) for each in (fused, model)))
    assert_really_fused(fused)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert norms_in_pytorch(lambda: PARTS[name](fused)(x.requires_grad_())) == 0


EXTRACTORS = {
    "torchvision": lambda: create_feature_extractor(small_network(), {"1.0": "a", "1.1": "b"}),
    "timm": lambda: timm.create_model("resnet10t", features_only=True, out_indices=(0, 1)),
}


@pytest.mark.parametrize("name", EXTRACTORS)
def test_feature_extractors(name):
    fused, x = assert_means_the_same(randomized(EXTRACTORS[name]()), images(size=32)), images(size=32)
    assert_really_fused(fused)
    assert norms_in_pytorch(lambda: fused(x)) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantization_prepares_the_same_modules():
    def prepared(model):
        model.fuse_model(is_qat=True)
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
        return [type(each) for each in torch.ao.quantization.prepare_qat(model).modules()]

    model = torchvision.models.quantization.mobilenet_v2()
    assert prepared(fused_copy(model)) == prepared(model)


def test_a_replica_for_data_parallel_runs_its_own_tensors():
    block, x = fuse(randomized(BasicBlock(8, 8)).eval()), images(channels=8)
    other = randomized(BasicBlock(8, 8)).eval()
    block(x)
    replica = block._replicate_for_data_parallel()
    for name, child in other.named_children():
        replica._modules[name] = block._modules[name]._replicate_for_data_parallel()
        replica._modules[name]._buffers.update(child._buffers)
        vars(replica._modules[name]).update(child._parameters)
    torch.testing.assert_close(replica(x), other(x))
    assert norms_in_pytorch(lambda: replica(x)) == 0


def test_running_statistics_that_are_learned_get_their_gradients():
    model = randomized(nn.Sequential(nn.Conv2d(3, 8, 1), torchvision.ops.FrozenBatchNorm2d(8)))
    fused, x = fused_copy(model), images()
    for each in (model, fused):
        each[1].running_var.requires_grad_()
        step(each, x)
    torch.testing.assert_close(fused[1].running_var.grad, model[1].running_var.grad)


def test_twinfuses_layers_take_the_options_wherever_they_are():
    block = changed(BasicBlock(8, 8), conv1=twinfuse.torch.ConvBias(8, 8, 1))
    model = nn.Sequential(nn.Conv2d(3, 8, 1), twinfuse.torch.BatchNorm(8), block)
    fuse(model, check_every=1)(images())
    found = report(model)
    assert list(found.fused) == ["1.bn", "2.conv1", "2.bn1", "2.bn2"]
    assert model[1]._twinfuse_session.options.check_every == 1
    assert block.conv1._twinfuse_session is model[1]._twinfuse_session


def test_the_children_of_a_stem_still_work_alone():
    model, x = torchvision.models.resnet18(), images()
    assert torch.equal(fused_copy(model).conv1(x), model.conv1(x))


def test_a_model_can_be_fused_before_it_has_memory():
    model, x = small_network(), images()
    fused = fuse(copy.deepcopy(model).to("meta"))
    assert fused(x.to("meta")).shape == (4, 5)
    fused.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_same(step(fused, x), step(model, x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cudnn"}, "use one of auto, legacy"),
        ({"check_every": -1}, "check_every is -1"),
        ({"check_every": 0.5}, "check_every is 0.5"),
        ({"on_mismatch": "ignore"}, "use one of stop"),
        ({"include": ["0", "layer1"]}, "include has 'layer1', which is the path of no module"),
        ({"exclude": 3}, "exclude has 3"),
        ({"plant_fault": "typo"}, "use one of border-row"),
        ({"plant_fault": "border-row:layer9"}, "layer9"),
        ({"plant_fault": "border-row:4"}, "nothing to fuse"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = small_network()
    with pytest.raises(twinfuse.InvalidArgumentError, match=message):
        fuse(model, **options)
    assert not report(model).fused


def test_only_a_module_can_be_fused():
    with pytest.raises(twinfuse.InvalidArgumentError, match="must be a torch.nn.Module"):
        fuse(small_network().state_dict())
