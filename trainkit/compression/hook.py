"""A DDP communication hook that averages gradients in quantised form: scatter, reduce, all-gather.

Each rank owns one chunk of a bucket. It receives the others' quantised versions of that chunk, adds its own exact one,
and sends the quantised sum to all. Every rank, the owner too, decodes those same bytes, so all end bit-identical.

Ranks pair collectives by the order in which they start, and Future callbacks run in an order that differs between
ranks. So there are none: a bucket's all-gather starts in the next bucket's hook call, and the last call decodes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.futures import Future

from trainkit.compression.codec import decode, encode
from trainkit.seeds import derive_seed

MIN_QUANTISED = 1024  # smaller parameters, and biases and norms of any size, are sent exactly
FACTORS = "powersgd.safetensors"  # in a checkpoint


@dataclass
class Compression:
    """The hook's settings and state."""

    names: dict[Tensor, str]  # state is keyed by parameter, because DDP regroups its buckets
    bits: int
    block_size: int = 1024
    stochastic: bool = False
    feedback: bool = False
    seed: int = 0
    scaler: torch.amp.GradScaler | None = None
    step: int = 0  # seeds the stochastic rounding
    residuals: dict[str, Tensor] = field(default_factory=dict)  # unscaled, so that a new loss scale cannot skew them
    bytes_per_step: int = 0  # sent by this rank in the last step
    transfers: list["_Transfer"] = field(default_factory=list)
    rank: int = 0  # of PowerSGD's approximation, for that hook
    factors: dict[str, Tensor] = field(default_factory=dict)  # PowerSGD's, which are the same on every process

    def reset(self) -> None:
        self.factors.clear()
        self.step = 0

    def save(self, checkpoint: Path) -> None:
        if self.factors and dist.get_rank() == 0:
            save_file(self.factors, checkpoint / FACTORS)

    def load(self, checkpoint: Path, step: int) -> None:
        device = next(iter(self.names)).device
        self.step = step
        if (checkpoint / FACTORS).exists():
            self.factors = {name: factor.to(device) for name, factor in load_file(checkpoint / FACTORS).items()}

    def state_dict(self) -> dict[str, Tensor]:
        """What each process has of its own. The weights are owed the sum of these over the processes."""
        return self.residuals

    def load_state_dict(self, residuals: dict[str, Tensor]) -> None:
        self.residuals = residuals


@dataclass
class _Transfer:
    """One bucket on its way."""

    buffer: Tensor
    future: Future[Tensor]
    generator: torch.Generator | None
    exact: list[Tensor] = field(default_factory=list)  # views of the buffer
    quantised: dict[str, Tensor] = field(default_factory=dict)
    exact_sum: Tensor = field(init=False)
    chunks: Tensor = field(init=False)  # (ranks, blocks, block size)
    messages: Tensor = field(init=False)  # (senders, bytes), as received
    works: list[Any] = field(default_factory=list)
    sent: int = 0


def quantised_allreduce(state: Compression, bucket: dist.GradBucket) -> Future[Tensor]:
    """The hook. DDP requires the name `bucket`."""
    transfer = _scatter(state, bucket)
    if state.transfers:
        _reduce_and_gather(state, state.transfers[-1])
    state.transfers.append(transfer)
    if bucket.is_last():
        _reduce_and_gather(state, transfer)
        state.bytes_per_step = sum(done.sent for done in state.transfers)
        state.step += 1
        while state.transfers:
            _deliver(state, state.transfers.pop(0))
    return transfer.future


def _scatter(state: Compression, bucket: dist.GradBucket) -> _Transfer:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    buffer = bucket.buffer()
    generator = None
    if state.stochastic:
        seed = derive_seed(state.seed, "rounding", state.step, bucket.index(), rank)
        generator = torch.Generator(buffer.device).manual_seed(seed)
    transfer = _Transfer(buffer, Future(devices=[buffer.device] if buffer.is_cuda else None), generator)
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        flat = gradient.as_strided([gradient.numel()], [1])  # in memory order, whatever the parameter's layout
        if parameter.ndim <= 1 or parameter.numel() < MIN_QUANTISED:
            transfer.exact.append(flat)
        else:
            transfer.quantised[state.names[parameter]] = flat

    if transfer.exact:
        transfer.exact_sum = torch.cat(transfer.exact).div_(ranks)
        transfer.works.append(dist.all_reduce(transfer.exact_sum, async_op=True))
        transfer.sent += 2 * (ranks - 1) * transfer.exact_sum.nbytes // ranks  # by a ring
    if transfer.quantised:
        transfer.chunks = _fill_blocks(state, transfer.quantised, ranks)
        theirs = torch.cat([transfer.chunks[:rank], transfer.chunks[rank + 1 :]])
        outgoing = _encode_leaving_error(state, theirs, generator)
        if state.feedback:
            transfer.chunks[:rank] = theirs[:rank]
            transfer.chunks[rank + 1 :] = theirs[rank:]
        transfer.messages = torch.empty_like(outgoing)
        rows = [int(peer != rank) for peer in range(ranks)]  # one message to and from each of the others
        transfer.works.append(dist.all_to_all_single(transfer.messages, outgoing, rows, rows, async_op=True))
        transfer.sent += 2 * outgoing.nbytes  # as much again in the all-gather
    return transfer


def _spans(gradients: Iterable[Tensor], chunks: Tensor) -> list[Tensor]:
    """Each gradient's place in the chunks: whole blocks, since none may mix two parameters' ranges."""
    lengths = [gradient.numel() + -gradient.numel() % chunks.shape[-1] for gradient in gradients]
    return list(chunks.view(-1).split([*lengths, chunks.numel() - sum(lengths)]))


def _fill_blocks(state: Compression, gradients: dict[str, Tensor], ranks: int) -> Tensor:
    blocks = sum(-(-gradient.numel() // state.block_size) for gradient in gradients.values())
    chunks = next(iter(gradients.values())).new_empty(ranks, -(-blocks // ranks), state.block_size, dtype=torch.float32)
    *spans, spare = _spans(gradients.values(), chunks)
    spare.zero_()
    for (name, gradient), span in zip(gradients.items(), spans, strict=True):
        values = torch.div(gradient.float(), ranks, out=span[: gradient.numel()])
        if name in state.residuals:
            values += state.scaler.scale(state.residuals[name]) if state.scaler else state.residuals[name]
        span[gradient.numel() :] = values[-1]  # zeros would widen the last block's range
    return chunks


def _encode_leaving_error(state: Compression, chunk: Tensor, generator: torch.Generator | None) -> Tensor:
    """With feedback, `chunk` then holds what the message lost."""
    message = encode(chunk, state.bits, generator)
    if state.feedback:
        chunk -= decode(message, state.bits, torch.empty_like(chunk))
    return message


def _reduce_and_gather(state: Compression, transfer: _Transfer) -> None:
    while transfer.works:
        transfer.works.pop().wait()
    if not transfer.quantised:
        return
    total = transfer.chunks[dist.get_rank()]
    total += decode(transfer.messages, state.bits, torch.empty_like(transfer.chunks[1:])).sum(0)
    message = _encode_leaving_error(state, total, transfer.generator)
    transfer.messages = message.new_empty(len(transfer.chunks), len(message))
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older torch
    transfer.works.append(gather(transfer.messages.view(-1), message, async_op=True))

    if state.feedback:
        scale = state.scaler.scale(total.new_ones(())) if state.scaler else 1.0
        spans = _spans(transfer.quantised.values(), transfer.chunks)
        for (name, gradient), span in zip(transfer.quantised.items(), spans, strict=False):
            state.residuals[name] = (span[: gradient.numel()] / scale).nan_to_num_(0, 0, 0)


def _deliver(state: Compression, transfer: _Transfer) -> None:
    if transfer.exact:
        means = transfer.exact_sum.split([gradient.numel() for gradient in transfer.exact])
        torch._foreach_copy_(transfer.exact, means)
    if transfer.quantised:
        transfer.works.pop().wait()
        decode(transfer.messages, state.bits, transfer.chunks)
        spans = _spans(transfer.quantised.values(), transfer.chunks)
        gradients = list(transfer.quantised.values())
        torch._foreach_copy_(gradients, [span[: len(each)] for each, span in zip(gradients, spans, strict=False)])
    transfer.future.set_result(transfer.buffer)
