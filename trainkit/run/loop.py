"""What happens between optimiser steps: seeding, timing, logging, saving and stopping."""

import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from accelerate.utils import gather_object
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from trainkit.data.bad_images import Tally, TooManyBad, too_many
from trainkit.data.batches import Examples, InOrder, Share, Shares, loader_settings, note_unused_workers, screening
from trainkit.data.sets import Collate, as_examples
from trainkit.errors import UserError, blame, say
from trainkit.launch.devices import seed_generators, to_device
from trainkit.launch.environment import LAUNCHER, command_with, script_name, shard_count
from trainkit.launch.job import end_job
from trainkit.launch.timeouts import SET_UP_MINUTES, limit_waits
from trainkit.run.checkpoints import check_nothing_else_is_sharded, count_checkpointed, save_checkpoint
from trainkit.run.metrics import headline, write_row
from trainkit.run.micro_batches import EVALUATION, MicroBatches, batch_norms, has_sync_batch_norm, micro_batch_numbers
from trainkit.run.outputs import release_folders
from trainkit.run.replicas import check_gradients_were_averaged, check_weights
from trainkit.run.schedules import check_schedulers, schedulers_of, steps_taken
from trainkit.run.sharding import share_buffers
from trainkit.run.state import Place, Run
from trainkit.run.thawing import freeze_as_before
from trainkit.run.timing import WARM_UP_STEPS, close_interval, profiled_steps, read_clock, start_profiler
from trainkit.seeds import derive_seed
from trainkit.store.weights import config_of, save_model

POLL_SECONDS = 2.0  # `accelerate launch` kills a single process 5 s after passing on a signal, and several after 30 s


def steps(run: Run) -> Iterator[int]:
    """Yields the steps that are left, counting from 1. Meanwhile, SIGTERM and Ctrl-C save before they stop."""

    def note_signal(number: int, frame: object) -> None:
        run.stop_signal = run.stop_signal or number

    _check_set_up(run)
    freeze_as_before(run)
    accelerator = run.accelerator
    first = run.progress.next_step
    left = range(first, run.total_steps + 1)
    hidden = None if accelerator.is_main_process else True  # None hides it only where there is no terminal
    number = micro_batch_numbers(run)[0]
    run.progress.gathers |= has_sync_batch_norm(run)
    limit_waits(run.options.timeout_minutes)
    handlers = {kind: signal.signal(kind, note_signal) for kind in (signal.SIGTERM, signal.SIGINT)}
    try:
        for step in tqdm(left, initial=first - 1, total=run.total_steps, unit="step", leave=False, disable=hidden):
            # Dropout then needs no stored state, and works on ranks that the checkpoint never had.
            seed_generators(derive_seed(run.options.seed, "step", step, number), accelerator.device)
            run.progress.step = step
            run.progress.grad_accum = run.options.grad_accum
            run.progress.step_closed = False
            if step in profiled_steps(run)[:1]:
                start_profiler(run)
            taken = list(map(steps_taken, schedulers_of(run)))
            if step == run.clock.first_step and step in taken:  # trained already, and a scheduler must not step again
                accelerator.sync_gradients = False
            yield step
            check_schedulers(run, taken)
            if not run.progress.step_closed:
                raise UserError(
                    "a step did not reach tk.end_step(run), so it was not logged or saved: call that in each"
                )
        limit_waits(SET_UP_MINUTES)
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)


def train_batches(
    run: Run, examples: Examples[Any] | Dataset, collate_fn: Collate | None = None
) -> Iterator[tuple[int, MicroBatches[Any]]]:
    """Yields each step that is left, with this process's micro-batches on the device.

    `examples` is one of our datasets, or any map-style Dataset. A step that was stopped during its evaluation comes
    again with no micro-batches, as it is trained already.
    """
    accelerator = run.accelerator
    trained = run.progress.step
    source = as_examples(examples, collate_fn)
    run.examples = len(source)
    run.bad_images |= getattr(source, "bad", Tally())
    if not source.streamed:
        note_unused_workers(run.options)
    shares = Shares(source, run.options, accelerator.process_index, accelerator.num_processes, micro_batch_numbers(run))
    sampler = range(trained + 1, run.total_steps + 1)
    settings = loader_settings(accelerator, source, run.options.workers)
    loader = iter(DataLoader(shares, batch_size=None, sampler=sampler, **settings))
    norms = batch_norms(run)
    for step in steps(run):
        began = time.perf_counter()
        share = next(loader) if step > trained else Share([], {})
        run.clock.interval.waiting += time.perf_counter() - began
        if share.error:
            _save_before_step(run)
            raise UserError(share.error)
        run.new_faults |= share.faults
        yield step, MicroBatches(run, to_device(share.micro_batches, accelerator.device), norms)


def _save_before_step(run: Run) -> None:
    """Only a lone process can, since any others are inside the step already."""
    run.progress.step -= 1
    run.progress.step_closed = True
    if run.accelerator.num_processes == 1 and run.progress.step > run.clock.first_step:
        save_checkpoint(run)


def evaluation_due(run: Run) -> bool:
    """True every `--eval-every` steps, by default every epoch, and on the last step."""
    step = run.progress.step
    due = step % (run.options.eval_every or run.steps_per_epoch) == 0 or step == run.total_steps
    if due:
        read_clock(run)
        run.clock.next_poll = step  # so that `end_step` reads it again
        check_weights(run)
        share_buffers([run.model, run.model_to_save, *run.accelerator._custom_objects])
        seed_generators(derive_seed(run.options.seed, EVALUATION), run.accelerator.device)
    return due


def end_step(run: Run, **values: float) -> None:
    """Log, save and stop, each when it is due. `values`, such as the learning rate, join the log line.

    Waits for all processes, and exits if the run is to stop.
    """
    options = run.options
    clock = run.clock
    step = run.progress.step
    last = step == run.total_steps
    logging = step % options.log_every == 0 or bool(run.row) or last
    saving = step % options.save_every == 0 or last
    stopping = options.stop_after is not None and step - clock.first_step >= options.stop_after
    run.progress.step_closed = True
    check_gradients_were_averaged(run)
    is_early = step - clock.first_step <= WARM_UP_STEPS
    is_profiled = step in profiled_steps(run)[-1:]
    if not (is_profiled or logging or saving or stopping or step >= clock.next_poll):
        return

    read_clock(run)
    if is_profiled:
        clock.profiler.close()
    if is_early and run.accelerator.num_processes > 1:
        check_weights(run)
    stop_signal, overdue, poll_in = _poll(run)
    clock.next_poll = step + poll_in
    row = write_row(run, {**values, **close_interval(run)}) if logging else None
    # The share of bad images is judged by those read so far, once they are enough to tell.
    read = min(run.examples, max(1000, (step - clock.first_step) * options.batch_size))
    failure = None if last else too_many(run.faults, read, options.max_bad_share)
    if saving or stopping or stop_signal or overdue or failure:
        save_checkpoint(run)
    if failure:
        raise UserError(f"{failure}. The run is saved, and then resumes")
    if row:  # only now: Ctrl-C may have ended the program that reads our output
        shown = {name: value for name, value in row.items() if name not in ("eval_seconds", "save_seconds")}
        say(f"step {step}/{run.total_steps}  {headline(shown)}")
    if (stopping or stop_signal) and not last:
        _stop(run, stop_signal)
    clock.read_at = time.perf_counter()


Element = TypeVar("Element")


def stoppable(run: Run, batches: Iterable[Element]) -> Iterator[Element]:
    """An evaluation's batches, without unreadable images. On a signal it saves and exits, to evaluate again later."""

    def stop_if_signalled() -> None:
        if stop_signal := _poll(run)[0]:
            save_checkpoint(run)
            _stop(run, stop_signal)

    # `batches` may be a loader in any wrapping, such as tqdm's, so every prepared one is screened.
    orders = [getattr(loader, "dataset", None) for loader in (batches, *run.accelerator._dataloaders)]
    for order in {id(each): each for each in orders if isinstance(each, InOrder)}.values():
        try:
            for _ in screening(run.accelerator, run.options, order):
                stop_if_signalled()
        except TooManyBad:
            save_checkpoint(run)  # every process has come to the same count
            raise
        run.bad_images |= getattr(order.examples, "bad", Tally())
        run.bad_images = run.bad_images.reporting(order.faults, training=False)
    accelerator = run.accelerator
    first = 0
    for index, batch in enumerate(batches):
        stop_if_signalled()
        number = index * accelerator.num_processes + accelerator.process_index
        seed_generators(derive_seed(run.options.seed, EVALUATION, number), accelerator.device)
        run.place = place = Place(EVALUATION, first)
        yield batch
        first += accelerator.num_processes * place.size
    run.place = None
    seed_generators(derive_seed(run.options.seed, EVALUATION), accelerator.device)


def _poll(run: Run) -> tuple[int, bool, int]:
    """Agree on the signal to stop for (0 for none), whether a save is overdue, and the steps until the next poll."""
    if LAUNCHER and os.getppid() != LAUNCHER.pid:
        run.stop_signal = run.stop_signal or signal.SIGHUP
    overdue = time.monotonic() - run.clock.saved_at > 60 * run.options.save_minutes
    mine = [run.stop_signal, overdue, run.progress.seconds_per_step, len(run.new_faults), run.clock.interval.waiting]
    everyones = run.accelerator.gather(torch.tensor([mine], dtype=torch.float32, device=run.accelerator.device))
    stop_signal, overdue, seconds, any_faults, waiting = everyones.amax(0).tolist()
    run.clock.interval.waiting = waiting  # all wait for the slowest
    if any_faults:
        run.faults |= dict(gather_object(list(run.new_faults.items())))
        run.new_faults = {}
        run.bad_images = run.bad_images.reporting(run.faults, training=True)
    # A poll waits for the device, which a CPU does not mind.
    every_step = run.accelerator.device.type == "cpu" or not run.clock.timed_steps
    return int(stop_signal), bool(overdue), 1 if every_step else int(POLL_SECONDS / seconds)


def _stop(run: Run, stop_signal: int) -> NoReturn:
    words = ["--output-dir", str(run.folder), *(["--cpu"] if run.options.cpu else [])]
    command = f"main({words})" if script_name() == "notebook" else shlex.join(command_with(*words))
    say(f"saved and stopped at step {run.progress.step} of {run.total_steps}. To resume, run:\n  {command}")
    release_folders()
    end_job(run.accelerator)
    sys.exit(128 + stop_signal if stop_signal else 0)


def _check_set_up(run: Run) -> None:
    """Stop an edited script that leaves out a call on which the promises rest."""
    if shard_count() > 1:
        _check_sharding(run)
    if run.save_model is save_model:
        with blame("the model's config cannot be saved as config.json", TypeError):
            json.dumps(config_of(run.model))
    if run.restored is None:
        raise UserError("every launch would start at step 1: call tk.resume(run, net) before the loop")
    if run.restored != count_checkpointed(run):
        raise UserError(
            "a resumed run would reset what was prepared or registered after tk.resume: call tk.resume last"
        )


def _check_sharding(run: Run) -> None:
    if not isinstance(run.model, FSDPModule):
        raise UserError("the launch config asks for FSDP, and the script does not call tk.shard on its model")
    check_nothing_else_is_sharded(run)
    live = {parameter for model in run.accelerator._models for parameter in model.parameters()}
    groups = [group for optimizer in run.accelerator._optimizers for group in optimizer.param_groups]
    if any(parameter not in live for group in groups for parameter in group["params"]):
        raise UserError("an optimiser was built before tk.shard, so it would train nothing: build it after that call")
