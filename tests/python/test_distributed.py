"""DistributedDataParallel over two processes on this machine."""

import gc
import os

import torch
from support import (
    assert_really_fused,
    assert_same,
    fused_copy,
    images,
    small_network,
    state_after_step,
    weighted_sum,
)
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

RANKS = 2


def train_both_ways(rank, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(rank)
    plain, batches = small_network().to(device), [images(device) for _ in range(3)]
    fused = fused_copy(plain)
    for model in (plain, fused):
        parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
        weighted_sum(parallel(batches[0])).backward()
        with parallel.no_sync():
            weighted_sum(parallel(batches[1])).backward()
        weighted_sum(parallel(batches[2])).backward()
    assert_really_fused(fused)
    assert_same(state_after_step(fused), state_after_step(plain))
    gradients = [None] * RANKS
    distributed.all_gather_object(gradients, fused[0][0].weight.grad.cpu())
    assert torch.equal(*gradients)
    # As the group's last owner, it would join gloo's threads while it holds the GIL that they wait for.
    del parallel
    gc.collect()
    distributed.destroy_process_group()


def test_ranks_agree_with_each_other_and_with_the_unfused_model(device, tmp_path):
    torch.multiprocessing.spawn(train_both_ways, (tmp_path / "store", device), nprocs=RANKS)
