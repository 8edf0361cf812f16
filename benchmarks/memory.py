"""Count, without a GPU, the memory that the published sizes need on each one in bf16, with DDP and with FSDP.

    python -m benchmarks.memory

A parameter takes 16 bytes: its weight, its gradient and Adam's two moments. DDP adds autocast's copy of the weights.
FSDP adds 16 bytes for each parameter of a block, for those that are being gathered and reduced, and 8 for each
parameter outside the blocks. Activations are the tensors that a forward pass keeps for backward.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

from models.imagegpt import ImageGPT, ImageGPTConfig
from models.var import VAR, VARConfig

BATCH = 8  # images in a micro-batch, on each GPU
SHARDS = (4, 8)
VAR_DEPTHS = (16, 20, 24, 30)
IMAGEGPT_SIZES = {"s": (512, 24, 8), "m": (1024, 36, 8), "l": (1536, 48, 16)}  # width, layers, heads


def kept_bytes(forward: Callable[[int], Tensor], batch: int) -> int:
    """What the pass keeps for backward, and the logits with their gradient."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            kept[StorageWeakRef(tensor.untyped_storage())] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu", torch.bfloat16):
        logits = forward(batch).float()
        F.log_softmax(logits, -1)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) + 2 * logits.nbytes


def count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def row(name: str, model: Any, forward: Callable[[int], Tensor], blocks: nn.ModuleList) -> str:
    one = kept_bytes(forward, 1)
    plain = kept_bytes(forward, 2) - one
    model.recompute = True
    recomputed = kept_bytes(forward, 2) - kept_bytes(forward, 1) + plain / len(blocks)  # one block is live at a time

    state = 16 * count(model)
    gathered = 16 * count(blocks[0]) + 8 * (count(model) - count(blocks))
    fixed = [state + one - plain, *(state / shards + gathered for shards in SHARDS)]
    cells = [f"{count(model) / 1e6:,.0f} M", f"{plain / 2**30:.2f} / {recomputed / 2**30:.2f}"]
    cells += [" / ".join(f"{(held + BATCH * each) / 2**30:.1f}" for each in (plain, recomputed)) for held in fixed]
    return f"| {name} | {' | '.join(cells)} |"


def var_row(depth: int) -> str:
    model = VAR(VARConfig(depth=depth, embed_dim=64 * depth, num_heads=depth))
    length = sum(model.lengths[1:])

    def forward(batch: int) -> Tensor:
        return model(torch.zeros(batch, dtype=torch.long), torch.zeros(batch, length, model.config.z_channels))

    return row(f"VAR-d{depth}", model, forward, model.blocks)


def imagegpt_row(preset: str) -> str:
    width, layers, heads = IMAGEGPT_SIZES[preset]
    model = ImageGPT(ImageGPTConfig(hidden_size=width, n_layers=layers, n_heads=heads))

    def forward(batch: int) -> Tensor:
        return model(torch.zeros(batch, model.config.image_size**2, dtype=torch.long))

    return row(f"ImageGPT-{preset.upper()}", model, forward, model.h)


def main() -> None:
    sharded = " | ".join(f"FSDP, {shards} GPUs" for shards in SHARDS)
    print(f"| Model | Parameters | Activations of an image | DDP, 4 or 8 GPUs | {sharded} |\n|---{'|--:' * 5}|")
    with FakeTensorMode():
        for depth in VAR_DEPTHS:
            print(var_row(depth), flush=True)
        for preset in IMAGEGPT_SIZES:
            print(imagegpt_row(preset), flush=True)


if __name__ == "__main__":
    main()
