"""Run by torchrun on two processes. Each writes its gradients and state for the test to compare."""

import copy
import sys
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from examples.public_models import PatchCraft, Release
from s2fnet import S2FNet, fuse
from tests.agreement import gradients_of, loss_of, random_views, step_like
from tests.kinks import Kinks


def outcome(model):
    return {"gradients": gradients_of(model), "state": model.state_dict()}


def under_ddp(model, views):
    wrapped = DistributedDataParallel(model)
    for _ in range(2):  # the second step fails if the first left a parameter without gradient
        wrapped.zero_grad()
        loss_of(wrapped(views)).backward()
    return outcome(model)


def synchronised(model, views):
    """DDP refuses SyncBatchNorm on the CPU, so the gradients are averaged here."""
    loss_of(model(views)).backward()
    for gradient in gradients_of(model).values():
        dist.all_reduce(gradient)
        gradient /= dist.get_world_size()
    return outcome(model)


def whole_batch(like, model, views):
    step_like(like, model, views)
    return outcome(model)


def share_by_share(like, model, views):
    """What DDP should give: its state, and the mean of the gradients of all shares."""
    alone, shares = copy.deepcopy(model), views.chunk(2)
    with Kinks() as kinks:
        loss = sum(loss_of(alone(share)) for share in shares) / 2
    kinks.backward(loss, alone, gradients_of(like))
    return under_ddp(model, shares[dist.get_rank()]) | {"gradients": gradients_of(alone)}


def unevenly(model):
    """Only the first process has hooks, and in one step it alone has images."""
    views, is_first = torch.randn(4, 2, 3, 32, 32), dist.get_rank() == 0
    shared = fuse(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)))
    half = views.chunk(2)[dist.get_rank()]
    for path in ("group1_b.0", "group2.3", "group3.1") if is_first else ():
        shared.get_submodule(path).register_forward_hook(lambda *_: None)
    for step, part in enumerate((half, views[: 4 * is_first], half)):
        with ExitStack() as stack:
            if step == 2 and is_first:
                stack.enter_context(nn.modules.module.register_module_forward_hook(lambda *_: None))
            shared(part).sum().backward()
    for gradient in gradients_of(shared).values():
        dist.all_reduce(gradient)
    with Kinks() as kinks:
        loss = sum(model(views).sum() for _ in range(3))
    kinks.backward(loss, model, gradients_of(shared))
    return {"uneven fused": outcome(shared), "uneven whole batch": outcome(model)}


def main(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    views = random_views(4, 64)
    share = views.chunk(2)[dist.get_rank()]
    fused, reference, public = S2FNet(size=64), S2FNet(size=64, fused=False), Release(64)
    reference.load_state_dict(fused.state_dict())
    for weights in (public.freAttent.high_freq_weights, public.freAttent.low_freq_weights):
        weights.data.normal_(0, 1e-3)
    ours, theirs = (
        nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model), dist.group.WORLD)
        for model in (fused, public)
    )
    results = {
        "synchronised ours": synchronised(ours, share),
        "whole batch ours": whole_batch(ours, copy.deepcopy(reference), views),
        "synchronised public": synchronised(fuse(theirs), share),
        "whole batch public": whole_batch(theirs, public, public.prepare(views)),
        "ddp fused": under_ddp(fused, share),
        "ddp reference": share_by_share(fused, reference, views),
        **unevenly(PatchCraft()),
    }
    torch.save(results, f"{folder}/{dist.get_rank()}.pth")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
