"""What happens between optimiser steps: seeding, timing, logging, saving and stopping."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from trainkit.errors import UserError, say
from trainkit.launch.devices import seed_generators, to_device
from trainkit.launch.environment import LAUNCHER, command_with
from trainkit.launch.job import end_job
from trainkit.launch.timeouts import SET_UP_MINUTES, set_timeout
from trainkit.run import prepared
from trainkit.run.bad_images import Tally, TooManyBad, allowed_share, too_many
from trainkit.run.batches import (
    Examples,
    InOrder,
    Share,
    Shares,
    cumulative_weights,
    leave_out_unreadable,
    loader_settings,
    note_unused_workers,
)
from trainkit.run.checkpoints import save_checkpoint
from trainkit.run.checks.scores import watching_evaluation, watching_gathers
from trainkit.run.checks.set_up import check_set_up
from trainkit.run.checks.step import watching_steps
from trainkit.run.datasets import Collate, as_examples
from trainkit.run.leaving import say_left
from trainkit.run.metrics import headline, write_row
from trainkit.run.micro_batches import EVALUATION, MicroBatches, batch_norms, has_sync_batch_norm, micro_batch_numbers
from trainkit.run.outputs import release_folders
from trainkit.run.replicas import check_gradients_were_averaged, check_shared_state, check_weights
from trainkit.run.schedules import check_schedulers, schedulers_of, steps_taken
from trainkit.run.sharding import share_buffers
from trainkit.run.state import Place, Run
from trainkit.run.stored import class_flags
from trainkit.run.thawing import freeze_as_before
from trainkit.run.timing import WARM_UP_STEPS, close_interval, profiled_steps, read_clock, start_profiler
from trainkit.seeds import derive_seed

POLL_SECONDS = 2.0  # `accelerate launch` kills a single process 5 s after passing on a signal, and several after 30 s
Element = TypeVar("Element")


def train_batches(
    run: Run,
    examples: Examples[Any] | Dataset,
    collate_fn: Collate | None = None,
    *,
    weights: Sequence[float] | Tensor | None = None,
    second: Examples[Any] | Dataset | None = None,
) -> Iterator[tuple[int, MicroBatches[Any]]]:
    """Yield each step that is left, with this process's micro-batches on the device. Waits for all processes.

    A step that was stopped during its evaluation comes again with no micro-batches, as it is trained already.

    Args:
        run: from `claim_run`, after `resume`.
        examples: one of our datasets, or any map-style Dataset.
        collate_fn: for a Dataset of your own; by default torch's.
        weights: one for each example. A step then draws its examples in proportion to them, with replacement.
        second: another dataset, of any size. Each micro-batch is then a pair, with as many examples of each.
    """
    source = as_examples(examples, collate_fn)
    run.examples = len(source)
    if not source.streamed:
        note_unused_workers(run.options)
    loaders = [_shares_left(run, source, run.options.seed, weights)]
    if second is not None:
        other = as_examples(second, None if hasattr(second, "streamed") else collate_fn)
        fills_a_batch = len(other) >= run.options.batch_size
        seed = derive_seed(run.options.seed, "second")
        loaders.append(_shares_left(run, other, seed, None if fills_a_batch else torch.ones(len(other))))

    last_trained = run.progress.step
    norms = batch_norms(run)
    for step in steps(run):
        began = time.perf_counter()
        shares = [next(loader) if step > last_trained else Share([], {}) for loader in loaders]
        run.clock.interval.waiting += time.perf_counter() - began
        for share in shares:
            if share.error:
                _save_before_step(run)
                raise UserError(share.error)
            run.new_faults |= share.faults

        batches = shares[0].micro_batches
        if second is not None:
            batches = list(zip(batches, shares[1].micro_batches, strict=True))
        yield step, MicroBatches(run, to_device(batches, run.accelerator.device), norms)


def _shares_left(
    run: Run, source: Examples[Any], seed: int, weights: Sequence[float] | Tensor | None
) -> Iterator[Share]:
    """A step's examples follow from the seed and the step, so the loader simply starts after the last trained one."""
    accelerator = run.accelerator
    run.bad_images |= getattr(source, "bad", Tally())
    shares = Shares(source, run.options, accelerator.process_index, accelerator.num_processes, micro_batch_numbers(run))
    shares.seed = seed
    if weights is not None:
        shares.cumulative_weights = cumulative_weights(weights, len(source))
    remaining = range(run.progress.step + 1, run.total_steps + 1)
    settings = loader_settings(accelerator, source, run.options.workers)
    return iter(DataLoader(shares, batch_size=None, sampler=remaining, **settings))


def steps(run: Run) -> Iterator[int]:
    """Yield each step that is left, counting from 1, for a script that makes its own batches. Waits for all processes.

    During the loop, SIGTERM and Ctrl-C save before they stop.

    Args:
        run: from `claim_run`, after `resume`.
    """
    check_set_up(run)
    freeze_as_before(run)
    run.progress.gathers |= has_sync_batch_norm(run)

    first = run.progress.next_step
    remaining = range(first, run.total_steps + 1)
    hidden = None if run.accelerator.is_main_process else True  # None hides the bar only where there is no terminal
    with _in_loop(run), watching_steps(run), watching_gathers(run.accelerator):
        for step in tqdm(remaining, initial=first - 1, total=run.total_steps, unit="step", leave=False, disable=hidden):
            _begin_step(run, step)
            scheduler_steps = [steps_taken(scheduler) for scheduler in schedulers_of(run)]
            if step == run.clock.first_step and step in scheduler_steps:
                run.accelerator.sync_gradients = False  # it is trained already, and a scheduler must not step again
            yield step
            check_schedulers(run, scheduler_steps)
            if not run.progress.step_closed:
                raise UserError(
                    "a step did not reach tk.end_step(run), so it was not logged or saved: call that in each"
                )


@contextmanager
def _in_loop(run: Run) -> Iterator[None]:
    """The timeout is short, and a signal's handler only takes note. The processes then agree to stop, in `_poll`."""

    def note_signal(number: int, frame: object) -> None:
        run.stop_signal = run.stop_signal or number

    handlers = {number: signal.signal(number, note_signal) for number in (signal.SIGTERM, signal.SIGINT)}
    set_timeout(run.options.timeout_minutes)
    try:
        yield
    finally:  # also after a `break`
        say_left(run)
        set_timeout(SET_UP_MINUTES)
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _begin_step(run: Run, step: int) -> None:
    # Seeded from the step, dropout needs no stored state, and works on ranks that the checkpoint never had.
    first_micro_batch = micro_batch_numbers(run)[0]
    seed_generators(derive_seed(run.options.seed, "step", step, first_micro_batch), run.accelerator.device)
    run.progress.step = step
    run.progress.grad_accum = run.options.grad_accum
    run.progress.step_closed = False
    if step in profiled_steps(run)[:1]:
        start_profiler(run)


def _save_before_step(run: Run) -> None:
    """Only a lone process can, since any others are inside the step already."""
    run.progress.step -= 1
    run.progress.step_closed = True
    if run.accelerator.num_processes == 1 and run.progress.step > run.clock.first_step:
        save_checkpoint(run)


def evaluation_batches(run: Run, loader: Iterable[Element]) -> Iterator[Element] | None:
    """Return the `stoppable` batches of a loader if `evaluation_due`, and otherwise None. Waits for all processes.

    Args:
        run: from `claim_run`.
        loader: an `eval_loader`, after `prepare`.
    """
    if not evaluation_due(run):
        return None
    return stoppable(run, loader)


def evaluation_due(run: Run) -> bool:
    """Say whether to evaluate now: every `--eval-every` steps or else every epoch, and on the last step.

    If so, it waits for all processes, checks their weights, and gives them the main one's buffers.

    Args:
        run: from `claim_run`.
    """
    step = run.progress.step
    interval = run.options.eval_every or run.steps_per_epoch
    if step % interval != 0 and step != run.total_steps:
        return False
    read_clock(run)
    run.clock.next_poll = step  # so that `end_step` reads the clock again
    check_weights(run)
    share_buffers([run.model, run.model_to_save, *prepared.registered(run.accelerator)])
    seed_generators(derive_seed(run.options.eval_seed, EVALUATION), run.accelerator.device)
    return True


def stoppable(run: Run, batches: Iterable[Element]) -> Iterator[Element]:
    """Yield an evaluation's batches, without unreadable images. Waits for all processes.

    On a signal it saves and exits, and the next launch evaluates again.

    Args:
        run: from `claim_run`.
        batches: an `eval_loader` after `prepare`, in any wrapping such as tqdm's.
    """
    accelerator = run.accelerator
    _leave_out_unreadable(run, batches)
    first_example = 0
    with watching_evaluation(run):
        for index, batch in enumerate(batches):
            _stop_if_signalled(run)
            batch_number = index * accelerator.num_processes + accelerator.process_index
            seed_generators(derive_seed(run.options.eval_seed, EVALUATION, batch_number), accelerator.device)
            place = Place(EVALUATION, first_example)
            run.place = place
            yield batch
            first_example += accelerator.num_processes * place.size
    run.place = None
    seed_generators(derive_seed(run.options.eval_seed, EVALUATION), accelerator.device)


def _leave_out_unreadable(run: Run, batches: Iterable[Any]) -> None:
    """A wrapping may hide which loader `batches` is, so this goes through every prepared one."""
    datasets = [getattr(loader, "dataset", None) for loader in (batches, *prepared.loaders(run.accelerator))]
    orders = {id(dataset): dataset for dataset in datasets if isinstance(dataset, InOrder)}
    for order in orders.values():
        try:
            for _ in leave_out_unreadable(run.accelerator, run.options, order):
                _stop_if_signalled(run)
        except TooManyBad:
            save_checkpoint(run)  # every process has come to the same count
            raise
        run.bad_images |= getattr(order.examples, "bad", Tally())
        run.bad_images = run.bad_images.reporting(order.faults, training=False)


def end_step(run: Run, **values: float) -> None:
    """Log, save and stop, each when it is due. Waits for all processes, and exits if the run is to stop.

    Args:
        run: from `claim_run`.
        values: further numbers for the log line, such as the learning rate.
    """
    options = run.options
    clock = run.clock
    step = run.progress.step
    steps_in_launch = step - clock.first_step
    run.progress.step_closed = True
    check_gradients_were_averaged(run)

    is_last = step == run.total_steps
    log_due = step % options.log_every == 0 or bool(run.row) or is_last
    save_due = step % options.save_every == 0 or is_last
    stop_due = options.stop_after is not None and steps_in_launch >= options.stop_after
    profile_ends = step in profiled_steps(run)[-1:]
    if not (log_due or save_due or stop_due or profile_ends or step >= clock.next_poll):
        return  # as in most steps on a GPU, which therefore do not wait for the device

    read_clock(run)
    if profile_ends:
        clock.profiler.close()
    if steps_in_launch <= WARM_UP_STEPS and run.accelerator.num_processes > 1:
        check_weights(run)
        check_shared_state(run)
    poll = _poll(run)
    clock.next_poll = step + poll.steps_to_next

    row = None
    if log_due:
        row = write_row(run, {**values, **close_interval(run)})
    failure = None if is_last else _too_many_bad_images(run, steps_in_launch)
    if save_due or stop_due or poll.stop_signal or poll.is_save_overdue or failure:
        save_checkpoint(run)
    if failure:
        raise UserError(f"{failure}. The run is saved, and then resumes")
    if row:  # only after saving: Ctrl-C may have ended the program that reads our output
        shown = {name: value for name, value in row.items() if name not in ("eval_seconds", "save_seconds")}
        say(f"step {step}/{run.total_steps}  {headline(shown)}")
    if (stop_due or poll.stop_signal) and not is_last:
        _stop(run, poll.stop_signal)
    clock.read_at = time.perf_counter()


def _too_many_bad_images(run: Run, steps_in_launch: int) -> str | None:
    """Their share is judged by the images that were read so far, once those are enough to tell."""
    read = max(1000, steps_in_launch * run.options.batch_size)
    return too_many(run.faults, min(read, run.examples), allowed_share(run.options))


class _Poll(NamedTuple):
    stop_signal: int  # 0 for none
    is_save_overdue: bool
    steps_to_next: int


def _poll(run: Run) -> _Poll:
    """The processes agree on what any one of them has noticed. Waits for all of them, and for the device."""
    accelerator = run.accelerator
    clock = run.clock
    if LAUNCHER and os.getppid() != LAUNCHER.pid:  # the launcher has died
        run.stop_signal = run.stop_signal or signal.SIGHUP
    is_overdue = time.monotonic() - clock.saved_at > 60 * run.options.save_minutes
    own = [run.stop_signal, is_overdue, run.progress.seconds_per_step, len(run.new_faults), clock.interval.waiting]
    everyones = accelerator.gather(torch.tensor([own], dtype=torch.float32, device=accelerator.device))
    stop_signal, is_overdue, seconds_per_step, any_faults, longest_wait = everyones.amax(0).tolist()

    clock.interval.waiting = longest_wait  # all wait for the slowest
    if any_faults:
        run.faults |= dict(gather_object(list(run.new_faults.items())))
        run.new_faults = {}
        run.bad_images = run.bad_images.reporting(run.faults, training=True)

    steps_to_next = 1  # a CPU does not mind being waited for
    if accelerator.device.type != "cpu" and clock.timed_steps:
        steps_to_next = int(POLL_SECONDS / seconds_per_step)
    return _Poll(int(stop_signal), bool(is_overdue), steps_to_next)


def _stop_if_signalled(run: Run) -> None:
    if stop_signal := _poll(run).stop_signal:
        save_checkpoint(run)
        _stop(run, stop_signal)


def _stop(run: Run, stop_signal: int) -> NoReturn:
    flags = ["--output-dir", run.folder.absolute(), *class_flags(run.options)]
    if run.options.cpu:
        flags.append("--cpu")
    say(
        f"saved and stopped at step {run.progress.step} of {run.total_steps}. To resume, run:\n  {command_with(*flags)}"
    )
    release_folders()
    end_job(run.accelerator)
    sys.exit(128 + stop_signal if stop_signal else 0)  # as a shell reports a signal
