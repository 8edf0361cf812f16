"""Each rank of test_allreduce.py drives the hook through DDP with chosen gradients, and saves what comes out."""

import random
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.compression.hook import Compression, quantised_allreduce
from trainkit.compression.powersgd import low_rank_allreduce

# Equal sizes, so that collectives paired wrongly would go unnoticed by gloo, and awkward ones.
SHAPES = [(32, 64)] * 8 + [(33, 37), (1, 1025), (2000,), (5, 5), (8, 16, 3, 3)]
BLOCK = 64


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def forward(self, gradients):
        terms = [(weight * gradient).sum() for weight, gradient in zip(self.weights, gradients, strict=True)]
        for term in terms:
            term.register_hook(lambda _: time.sleep(random.random() / 1000))
        return sum(terms)


def exchange(steps, overflow_at=None, rescale=False, **settings):
    model, scaler = Given(), torch.amp.GradScaler("cpu", init_scale=1.0) if rescale else None
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.005)
    state = Compression({p: name for name, p in model.named_parameters()}, block_size=BLOCK, scaler=scaler, **settings)
    buckets, inputs, outputs = set(), [], []

    def counting(state, bucket):
        buckets.add(bucket.index())
        return (low_rank_allreduce if state.rank else quantised_allreduce)(state, bucket)

    ddp.register_comm_hook(state, counting)
    for step in range(steps):
        inputs.append([torch.randn(shape) + 3 for shape in SHAPES])
        if state.rank:  # nothing, once DDP has settled its buckets; and then matrices of rank one
            ones = [torch.outer(torch.arange(shape[0]).cos(), torch.ones(shape[1:]).flatten()) for shape in SHAPES]
            inputs[-1] = [
                (step > 1) * (1 + dist.get_rank()) * each.view(shape) for each, shape in zip(ones, SHAPES, strict=True)
            ]
        if step == overflow_at and dist.get_rank() == 1:
            inputs[-1][0][0, 0], inputs[-1][1][-1, -1] = torch.inf, torch.nan
        model.zero_grad()
        loss = ddp(inputs[-1])
        (scaler.scale(loss) if scaler else loss).backward()
        outputs.append([weight.grad / (scaler.get_scale() if scaler else 1) for weight in model.weights])
        if scaler:
            scaler.update(4.0 ** (step % 3))
    residuals = [state.residuals.get(name, torch.zeros(p.numel())).view_as(p) for name, p in model.named_parameters()]
    return {"inputs": inputs, "outputs": outputs, "residuals": residuals, "buckets": len(buckets)}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    random.seed(dist.get_rank())
    torch.manual_seed(dist.get_rank())
    cases = {f"nearest {bits}": exchange(4, bits=bits) for bits in range(1, 9)}
    cases |= {f"stochastic {bits}": exchange(4, bits=bits, stochastic=True) for bits in range(1, 9)}
    cases |= {f"feedback {bits}": exchange(40, bits=bits, feedback=True, rescale=bits == 2) for bits in (1, 2)}
    cases["overflow"] = exchange(4, overflow_at=2, bits=3, feedback=True)
    cases["PowerSGD"] = exchange(3, bits=32, rank=1)
    torch.save(cases, f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
