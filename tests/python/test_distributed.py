"""Two processes on this machine: DistributedDataParallel, FSDP2 and SyncBatchNorm."""

import copy
import gc
import os
from datetime import timedelta
from unittest import mock

import pytest
import timm
import torch
import torchvision
from support import (
    assert_really_fused,
    assert_same,
    fused_copy,
    images,
    small_network,
    state_after_step,
    weighted_sum,
)
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from twinfuse.torch import fuse, report

RANKS = 2


def ranks_agree_with_each_other_and_with_the_unfused_model(rank, device):
    plain, batches = small_network().to(device), [images(device) for _ in range(3)]
    fused = fused_copy(plain, tune=False)
    for model in (plain, fused):
        parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
        weighted_sum(parallel(batches[0])).backward()
        with parallel.no_sync():
            weighted_sum(parallel(batches[1])).backward()
        weighted_sum(parallel(batches[2])).backward()
    assert_really_fused(fused)
    assert len(report(fused).plans) > 1, "The gradients arrive all at once."
    assert_same(state_after_step(fused), state_after_step(plain))
    gradients = [None] * RANKS
    distributed.all_gather_object(gradients, fused[0][0].weight.grad.cpu())
    assert torch.equal(*gradients)


def synchronized_model():
    model = small_network()
    model[0][0] = nn.Conv2d(3, 8, 3, padding=1)  # With a bias.
    model[0][1] = timm.layers.BatchNormAct2d(8, act_layer="silu")
    return model.double()


def converted(model):
    return timm.layers.convert_sync_batchnorm(model)


# Each makes one rank's model, and the function that runs it.
WAYS = {
    "converted first": lambda model, rank: fuse(converted(model), tune=False, check_every=1),
    "fused first": lambda model, rank: converted(fuse(model, tune=False)),
    "one rank falls back": lambda model, rank: fuse(converted(model), backend="legacy" if rank else "auto"),
    "the ranks fuse other parts": lambda model, rank: fuse(converted(model), exclude=["1.1.bn3", "0"][rank]),
    "one rank is compiled": lambda model, rank: torch.compile(
        fuse(converted(model)), backend="aot_eager", disable=rank == 0
    ),
}


def shared_statistics_are_those_of_the_whole_batch(rank, device):
    """PyTorch has no SyncBatchNorm on the CPU, so one process with both batches is the judge."""
    torch.manual_seed(0)
    whole, x, dy = synchronized_model(), images(n=7).double(), torch.randn(7, 5).double()
    fresh, own = copy.deepcopy(whole), slice(0, 3) if rank == 0 else slice(3, 7)
    (y := whole(x)).backward(dy)
    for name, way in WAYS.items():
        run = way(model := copy.deepcopy(fresh), rank)
        (ours := run(x[own])).backward(dy[own])
        for each in model.parameters():
            distributed.all_reduce(each.grad)
        torch.testing.assert_close(
            (ours, state_after_step(model)),
            (y[own], state_after_step(whole)),
            msg=lambda m, name=name: f"{name}: {m}",
        )
        if rank == 0 and "parts" not in name:
            assert_really_fused(model)
        assert bool(report(model).fallbacks) == (rank == 1 and "falls back" in name)


def exchanges_and_gradient_buckets_do_not_cross(rank, device):
    """One rank falls back, so its buckets leave at other moments. The stem's sums lie in the saved buffer."""
    torch.manual_seed(0)
    whole = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5).double()
    x, own = images(n=8, size=32).double(), slice(4 * rank, 4 * rank + 4)
    model = fuse(converted(copy.deepcopy(whole)), backend="legacy" if rank else "auto")
    with mock.patch.object(DistributedDataParallel, "_passing_sync_batchnorm_handle"):  # It insists on a GPU.
        parallel = DistributedDataParallel(model, bucket_cap_mb=1)
    for _ in range(2):
        whole(x).square().mean().backward()
        parallel(x[own]).square().mean().backward()
    torch.testing.assert_close(state_after_step(model), state_after_step(whole))
    assert bool(report(model).fallbacks) == (rank == 1)


def shared_statistics_are_pytorchs(rank, device):
    torch.manual_seed(0)
    plain = nn.SyncBatchNorm.convert_sync_batchnorm(small_network()).to(device)
    fused, x = fused_copy(plain), images(device, n=7)[: 3 + rank] + rank
    for model in (plain, fused):
        weighted_sum(model(x)).backward()
    assert_really_fused(fused)
    assert_same(state_after_step(fused), state_after_step(plain))


def sharded(model):
    for each in (*model[1], model):
        fully_shard(each, mesh=distributed.device_mesh.init_device_mesh("cpu", (RANKS,)))
    return model


def sharding_comes_before_or_after(rank, device):
    torch.manual_seed(0)
    fresh, x = small_network(), images()[2 * rank : 2 * rank + 2]
    plain, *fused = (
        sharded(copy.deepcopy(fresh)),
        fuse(sharded(copy.deepcopy(fresh))),
        sharded(fused_copy(fresh)),
    )
    for model in (plain, *fused):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            weighted_sum(model(x)).backward()
            optimizer.step()
    for model in fused:
        assert_really_fused(model)
        torch.testing.assert_close(*([p.full_tensor() for p in each.parameters()] for each in (model, plain)))


def in_a_rank(rank, work, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS, timeout=timedelta(minutes=3)
    )
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(rank)
    work(rank, device)
    # As the group's last owner, a wrapper would join gloo's threads while it holds the GIL that they need.
    gc.collect()
    distributed.destroy_process_group()


def spawn(work, device, folder):
    torch.multiprocessing.spawn(in_a_rank, (work, folder / "store", device), nprocs=RANKS)


def test_data_parallel(device, tmp_path):
    spawn(ranks_agree_with_each_other_and_with_the_unfused_model, device, tmp_path)


@pytest.mark.parametrize(
    "work",
    [
        shared_statistics_are_those_of_the_whole_batch,
        exchanges_and_gradient_buckets_do_not_cross,
        sharding_comes_before_or_after,
    ],
)
def test_on_the_cpu(work, tmp_path):
    spawn(work, torch.device("cpu"), tmp_path)


def test_sync_batch_norm_on_a_gpu(cuda, tmp_path):
    spawn(shared_statistics_are_pytorchs, cuda, tmp_path)
