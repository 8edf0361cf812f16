"""Which examples each process sees: in training a function of the seed and the step, in evaluation each one once."""

import math
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache, partial
from multiprocessing.util import Finalize
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainkit.errors import UserError, end_workers, say, say_once
from trainkit.launch.environment import usable_cores
from trainkit.launch.options import DataOptions, RunOptions, was_typed
from trainkit.run.bad_images import Faults, TooManyBad, allowed_share, too_many
from trainkit.run.datasets import Collate, as_examples
from trainkit.seeds import generator


class Noise(IntEnum):
    """The columns of `batch.noise`: each example's own random numbers for a step, uniform in [0, 1)."""

    ACROSS = 0  # where a crop lies
    DOWN = 1
    MIRROR = 2
    DROP_LABEL = 3
    CACHED_CROP = 4  # which of an image's encoded crops is used
    SPARE_1 = 5  # nothing of ours reads these two, and they alone are not 0.5 in evaluation
    SPARE_2 = 6
    ALTERNATING = 7  # below 0.5 in every other epoch, from a random start for each example


NOISE_COLUMNS = len(Noise)
CHUNK = 256  # images that each process screens at a time
UNUSED_WORKERS = "note: --workers is ignored for batches that are not read from image files as they are needed"
Taken = TypeVar("Taken", covariant=True)


class Examples(Protocol[Taken]):
    """A dataset that hands out whole batches, such as an ImageSet."""

    @property
    def streamed(self) -> bool: ...
    def __len__(self) -> int: ...
    def take(self, indices: Tensor, noise: Tensor) -> Taken: ...


@runtime_checkable
class FileExamples(Protocol):
    """Examples that can say which of their files cannot be read. Their `take` also has the argument `faults`."""

    def stamp(self, position: int) -> object:
        """A value that changes when the example's file does."""

    def fault(self, position: int) -> tuple[str, str] | None:
        """The file's name and the reason, if it cannot be read."""


def run_length(options: RunOptions, examples: int) -> tuple[int, int]:
    """Return the optimiser steps in the run, and in one epoch. An epoch drops the examples that do not fill a batch.

    Args:
        options: for `--batch-size`, `--epochs` and `--max-steps`.
        examples: the size of the training set.
    """
    per_epoch = examples // options.batch_size
    if per_epoch == 0:
        raise UserError(f"--batch-size {options.batch_size} is more than the {examples} training examples: lower it")
    return steps_asked(options, per_epoch), per_epoch


def steps_asked(options: RunOptions, per_epoch: int) -> int:
    """Return the optimiser steps in a run whose data never ends.

    Args:
        options: for `--epochs` and `--max-steps`.
        per_epoch: the steps that count as an epoch.
    """
    if options.max_steps:
        return options.max_steps
    steps = round(options.epochs * per_epoch, 6)  # or 0.1 * 30 would be just over 3
    if steps < 0.01:
        raise UserError(f"--epochs {options.epochs:g} is far less than one step of {per_epoch} in an epoch: raise it")
    return math.ceil(steps)


def check_warm_up(name: str, warm_up_steps: float, total_steps: int) -> None:
    """Warn if the warm-up takes the whole run.

    Args:
        name: the flag that sets it.
        warm_up_steps: its length.
        total_steps: the run's.
    """
    if warm_up_steps >= total_steps > 1:
        say(
            f"warning: the warm-up of {warm_up_steps:.0f} steps outlasts the run's {total_steps}, so the learning "
            f"rate never falls from its peak: lower {name}, or train for longer"
        )


@lru_cache(maxsize=2)  # for a second dataset
def _epoch_order(seed: int, epoch: int, examples: int) -> Tensor:
    return torch.randperm(examples, generator=generator(seed, "order", epoch))


@lru_cache(maxsize=2)
def _coins(seed: int, examples: int) -> Tensor:
    return torch.randint(2, (examples,), generator=generator(seed, "coins"))


def cumulative_weights(weights: Sequence[float] | Tensor, examples: int) -> Tensor:
    values = torch.as_tensor(weights).detach().cpu().double()
    if values.shape != (examples,):
        raise UserError(f"there are {examples} examples, and `weights` has the shape {tuple(values.shape)}")
    if not (values.isfinite().all() and values.min() >= 0 and values.sum() > 0):
        raise UserError("`weights` must be finite and not negative, and at least one must be above 0")
    return values.cumsum(0)


def global_batch(
    seed: int, step: int, examples: int, batch_size: int, cumulative: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The indices and noise of the whole batch of `step`, which counts from 1. `cumulative` are any weights' sums."""
    epoch, position = divmod(step - 1, max(1, examples // batch_size))
    if cumulative is None:
        indices = _epoch_order(seed, epoch, examples)[position * batch_size : (position + 1) * batch_size]
    else:
        draws = torch.rand(batch_size, dtype=torch.float64, generator=generator(seed, "weighted", step))
        indices = torch.searchsorted(cumulative, draws * cumulative[-1], right=True)
    noise = torch.rand(batch_size, NOISE_COLUMNS, generator=generator(seed, "noise", step))
    noise[:, Noise.ALTERNATING] = 0.25 + 0.5 * ((_coins(seed, examples)[indices] + epoch) % 2)
    return indices, noise


class Share(NamedTuple):
    """One process's part of a step."""

    micro_batches: list[Any]
    faults: Faults  # the images that had substitutes
    error: str = ""  # a worker's exception would arrive wrapped in its traceback


class ByStep(Dataset):
    """Its items follow from a step's number alone, so a loader over it needs no restoring."""


@dataclass
class Shares(ByStep, Generic[Taken]):
    """Item n is this process's share of step n."""

    examples: Examples[Taken]
    options: RunOptions
    rank: int
    processes: int
    numbers: list[int] | None = None  # of its micro-batches; by default consecutive ones
    seed: int | None = None  # by default --seed
    cumulative_weights: Tensor | None = None

    def __getitem__(self, step: int) -> Share:
        seed = self.options.seed if self.seed is None else self.seed
        indices, noise = global_batch(seed, step, len(self.examples), self.options.batch_size, self.cumulative_weights)
        count = self.options.grad_accum
        numbers = self.numbers or range(self.rank * count, (self.rank + 1) * count)
        parts = list(zip(indices.chunk(self.processes * count), noise.chunk(self.processes * count), strict=True))
        faults: Faults = {}
        take: Callable[..., Any] = self.examples.take
        if isinstance(self.examples, FileExamples) and self.examples.streamed:
            take = partial(take, faults=faults)
        try:
            return Share([take(*parts[number]) for number in numbers], faults)
        except UserError as error:
            return Share([], faults, str(error))


@dataclass
class InOrder(Dataset, Generic[Taken]):
    """Each example once. `leave_out_unreadable` may shorten it between two passes."""

    examples: Examples[Taken]
    stamps: dict[int, object] = field(default_factory=dict)  # of this process's share of the files, when last read
    faults: Faults = field(default_factory=dict)  # of those that cannot be read

    def __post_init__(self) -> None:
        self.count = len(self.examples)
        self.positions = torch.arange(self.count)  # the first `count` are those of the examples that can be read
        if isinstance(self.examples, FileExamples) and self.examples.streamed:
            self.positions.share_memory_()  # with the workers, which outlive a pass

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> Taken:
        positions = self.positions[indices]
        noise = torch.full((len(indices), NOISE_COLUMNS), 0.5)
        noise[:, Noise.SPARE_1 : Noise.SPARE_2 + 1] = self.spare_noise[positions]
        return self.examples.take(positions, noise)

    @cached_property
    def spare_noise(self) -> Tensor:
        return torch.rand(len(self.examples), 2, generator=generator("evaluation"))


def leave_out_unreadable(accelerator: Accelerator, options: RunOptions | DataOptions, order: InOrder) -> Iterator[None]:
    """Drop the unreadable images from `order`, and note them in it. Waits for all processes.

    That has to come before its pass: `gather_for_metrics` needs batches of equal size, and the true length.
    It yields after each chunk, so that a run can stop. A file is decoded again only if it has changed since last time.
    """
    images = order.examples
    if not (isinstance(images, FileExamples) and images.streamed):
        return

    def check(position: int) -> tuple[int, str, str] | None:
        stamp = images.stamp(position)
        if order.stamps.get(position) == stamp:
            return None
        if fault := images.fault(position):
            return position, *fault
        order.stamps[position] = stamp
        return None

    own_faults: list[tuple[int, str, str]] = []
    processes = accelerator.num_processes
    with ThreadPoolExecutor(max(1, options.workers)) as pool:  # Pillow decodes without Python's lock
        for first in range(0, len(images), CHUNK * processes):
            end = min(len(images), first + CHUNK * processes)
            own_faults += filter(None, pool.map(check, range(first + accelerator.process_index, end, processes)))
            yield
    found = sorted(gather_object(own_faults))

    order.faults = {name: reason for _, name, reason in found}
    if reason := too_many(order.faults, len(images), allowed_share(options)):
        raise TooManyBad(reason)
    readable = torch.ones(len(images), dtype=torch.bool)
    readable[[position for position, _, _ in found]] = False
    order.count = int(readable.sum())
    order.positions[: order.count] = readable.nonzero()[:, 0]


def eval_loader(
    accelerator: Accelerator,
    examples: Examples[Any] | Dataset,
    batch_size: int,
    workers: int = 0,
    collate_fn: Collate | None = None,
) -> DataLoader:
    """Return a loader to `prepare`, which gives each example once.

    Prepared, it fills its last batch with repeats. `gather_for_metrics` drops them if it is called inside the loop,
    on tensors with one row per example.

    Args:
        accelerator: the job's.
        examples: one of our datasets, or any map-style Dataset.
        batch_size: about how many examples a batch has, over all processes.
        workers: loader processes, which are used only if the examples are read from disk.
        collate_fn: for a Dataset of your own; by default torch's.
    """
    source = as_examples(examples, collate_fn)
    share = math.ceil(min(batch_size, len(source)) / accelerator.num_processes)
    settings = loader_settings(accelerator, source, workers)
    return DataLoader(InOrder(source), batch_size=share, persistent_workers=settings["num_workers"] > 0, **settings)


def index_loader(accelerator: Accelerator, count: int, batch_size: int, first: int = 0) -> DataLoader:
    """Return a loader to `prepare`, which deals out numbers as `eval_loader` does examples.

    Args:
        accelerator: the job's.
        count: the numbers end below this.
        batch_size: about how many a batch has, over all processes.
        first: the number to begin with.
    """
    share = math.ceil(min(batch_size, count) / accelerator.num_processes)
    indices: Any = range(first, count)
    return DataLoader(indices, batch_size=share, collate_fn=torch.tensor, generator=torch.Generator())


def note_unused_workers(options: RunOptions) -> None:
    if was_typed(options, "workers"):
        say_once(UNUSED_WORKERS)


def usable_workers(workers: int) -> int:
    """torch warns of more than there are cores."""
    return min(workers, usable_cores())


def loader_settings(accelerator: Accelerator, examples: Examples[Any], workers: int) -> dict[str, Any]:
    pin_memory = examples.streamed and accelerator.device.type == "cuda"
    return worker_settings(workers if examples.streamed else 0) | {"pin_memory": pin_memory}


def worker_settings(workers: int) -> dict[str, Any]:
    if workers:
        # They ignore the SIGTERM with which Python would end them, and it would wait. A Process skips `atexit`.
        Finalize(None, end_workers, exitpriority=0)
    return {
        "num_workers": usable_workers(workers),
        "collate_fn": _unchanged,
        "worker_init_fn": _ignore_stop_signals,
        "generator": torch.Generator(),  # a loader without one draws from the global stream when it starts
    }


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(worker: int) -> None:
    """Schedulers signal every process of a job, and a dead worker would crash its owner before that has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
