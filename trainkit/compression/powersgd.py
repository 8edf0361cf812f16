"""PyTorch's PowerSGD hook (Vogels, Karimireddy and Jaggi 2019), with its state where a checkpoint can hold it.

PyTorch keeps that state by the number of a DDP bucket. Here it is lent to the hook for one bucket at a time, and kept
under the names of that bucket's parameters.
"""

import hashlib
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future

from trainkit.compression.hook import Compression
from trainkit.seeds import derive_seed

EPSILON = 1e-12  # so that a gradient of zeros is not divided by its norm


def low_rank_allreduce(state: Compression, bucket: dist.GradBucket) -> Future[Tensor]:
    """The hook. DDP requires the name `bucket`."""
    index = bucket.index()
    ranks = dist.get_world_size()
    name = hashlib.sha256(repr([state.names[each] for each in bucket.parameters()]).encode()).hexdigest()[:16]
    seed = derive_seed(state.seed, "PowerSGD", name) % 2**32
    lent = PowerSGDState(None, state.rank, start_powerSGD_iter=2, orthogonalization_epsilon=EPSILON, random_seed=seed)
    lent.iter = 2  # from which it compresses. It waits only for DDP to settle its buckets, which `resume` has done
    if name in state.residuals:
        lent.error_dict[index] = ranks * state.residuals[name]
    if f"{name}.q" in state.factors:
        lent.p_memory_dict[index] = state.factors[f"{name}.p"]
        lent.q_memory_dict[index] = state.factors[f"{name}.q"]

    # Wherever CUDA is available the hook synchronises the bucket's device, which raises under --cpu.
    on_gpu = bucket.buffer().is_cuda
    with patch("torch.cuda.is_available", lambda: on_gpu):
        future = powerSGD_hook(lent, bucket)
        # It starts collectives in callbacks, so two buckets at once could pair theirs differently on two ranks.
        future.wait()

    state.residuals[name] = lent.error_dict[index] / ranks  # as the quantising hook's, their sum is what is owed
    q = lent.q_memory_dict[index]
    # The next step starts from this factor, and would never leave one that is zero.
    state.factors[f"{name}.q"] = q.where(q != 0, torch.arange(len(q), device=q.device).sin())
    state.factors[f"{name}.p"] = lent.p_memory_dict[index]
    sent = 2 * (ranks - 1) * q.element_size() * lent.total_numel_after_compression // ranks  # by a ring
    state.bytes_per_step = sent + (state.bytes_per_step if index else 0)
    return future
