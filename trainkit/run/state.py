"""What is known about a run in progress. Only data; the functions that act on it are in the modules around it."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from accelerate import Accelerator
from torch import Tensor, nn

from trainkit.launch.options import RunOptions
from trainkit.run.bad_images import Tally
from trainkit.store.record import TrainingRecord
from trainkit.store.weights import save_model


@dataclass
class Progress:
    """The part that a checkpoint stores, as JSON."""

    step: int = 0  # optimiser steps taken
    step_closed: bool = True  # false until that step's evaluation and log line are done
    totals: dict[str, list[float]] = field(default_factory=dict)  # [sum, steps] of each metric since the last log line
    scores: dict[str, Any] = field(default_factory=dict)  # the latest evaluation
    scored_step: int = 0
    scored_weights: list[list[float]] = field(default_factory=list)  # a summary of those that it scored
    seconds_per_step: float = 0.0  # in the steady state
    grad_accum: int = 0  # of the launch that trained the last step
    micro_batches_matter: bool = False  # whether batch norm or random numbers have acted in one
    gathers: bool = False  # whether the loss or a layer sees the examples of all processes together
    seconds: float = 0.0  # that all its launches have taken, from their first steps on
    built: dict[str, str] = field(default_factory=dict)  # a digest of each optimiser setting; see schedules.py
    requires_grad: list[tuple[int, bool]] = field(default_factory=list)  # the parameters that were frozen or thawed
    added_groups: list[tuple[int, list[int]]] = field(default_factory=list)  # an optimiser's number, and parameters

    @property
    def next_step(self) -> int:
        return self.step + 1 if self.step_closed else self.step


@dataclass
class Interval:
    """The steps since the last log line, and where its seconds went."""

    steps: int = 0
    training: float = 0.0
    waiting: float = 0.0  # for data, as a part of training
    evaluating: float = 0.0
    saving: float = 0.0


@dataclass
class Clock:
    """Times this launch's steps between moments when the device is idle, leaving out evaluation and saving."""

    first_step: int = 0
    step: int = 0
    read_at: float = field(default_factory=time.perf_counter)
    timed_steps: int = 0
    timed_seconds: float = 0.0
    waited: float = 0.0  # for data, since the first log line
    saved_at: float = field(default_factory=time.monotonic)
    next_poll: int = 0  # the step at which the processes next ask each other whether to save or stop
    began: float = field(default_factory=time.perf_counter)  # as if the run had never stopped
    interval: Interval = field(default_factory=Interval)
    profiler: ExitStack = field(default_factory=ExitStack)


@dataclass
class Place:
    """Which examples the script has in hand, so that their noise does not depend on how they were shared out."""

    name: str  # of the step, or of evaluation
    first: int = 0  # the position of the first example, or in evaluation that of the first process's first
    size: int = 0  # in evaluation, 0 until noise is drawn
    draws: int = 0


class HookState(Protocol):
    """The state of a DDP communication hook, beside what it gives to `register_per_process`."""

    bytes_per_step: int

    def reset(self) -> None: ...
    def save(self, checkpoint: Path) -> None: ...
    def load(self, checkpoint: Path, step: int) -> None: ...


@dataclass
class Run:
    """A run in progress, as `claim_run` returns it."""

    # For the script to read
    accelerator: Accelerator
    options: RunOptions
    folder: Path
    model: nn.Module  # as it was before `prepare`
    total_steps: int
    steps_per_epoch: int
    progress: Progress = field(default_factory=Progress)

    # For the script to set, before `resume`
    state: dict[str, Any] = field(default_factory=dict)  # its own tensors and plain values, which checkpoints keep
    model_to_save: nn.Module | None = None  # what goes into model/ and best/, if not `model`
    save_model: Callable[[Any, Path], None] = save_model  # writes those folders
    unit: str = "images"  # what a batch is made of

    # The inputs
    record: TrainingRecord = field(default_factory=TrainingRecord)
    sources: dict[str, str] = field(default_factory=dict)  # the fingerprints of the models that it starts from or uses
    examples: int = 0  # in the training split
    bad_images: Tally = field(default_factory=Tally)  # of all its launches
    faults: dict[str, str] = field(default_factory=dict)  # the bad training images of this launch
    new_faults: dict[str, str] = field(default_factory=dict)  # those of which only this process knows yet

    # The loop and the logs
    clock: Clock = field(default_factory=Clock)
    place: Place | None = None
    stop_signal: int = 0
    best_by: tuple[str, bool] | None = None  # the metric that chooses best/, and whether higher is better
    recorded: dict[str, dict[int, list[Tensor]]] = field(default_factory=dict)  # by step; not yet in progress.totals
    row: dict[str, Any] = field(default_factory=dict)  # this step's line of metrics.jsonl
    tracked_until: int = 0  # the last step that an earlier launch sent to the trackers

    # What `resume` found, against which later changes are seen
    hook_state: HookState | None = None
    per_process: dict[str, tuple[Any, bool]] = field(default_factory=dict)  # each object, and whether it is additive
    restored: int | None = None  # how many objects a checkpoint holds; None until `resume` is called
    replicated: dict[Any, list[str]] = field(default_factory=dict)  # each DDP wrapper, and the parameters it averages
    first_trainable: dict[Tensor, bool] = field(default_factory=dict)  # each parameter's flag, as the script set it up
    first_groups: list[int] = field(default_factory=list)  # how many parameter groups each optimiser was built with

    @property
    def micro_batches(self) -> int:
        """Those of a step, over all processes."""
        return self.accelerator.num_processes * self.options.grad_accum

    # What the checks have seen in this launch
    updated_step: int = 0  # the last in which an optimiser stepped
    first_gradients: list[list[float]] = field(default_factory=list)  # a summary of those of the first steps
    weights_noted_at: int | None = None  # the step of progress.scored_weights
    called_saved_model: bool = True  # in that step's evaluation
