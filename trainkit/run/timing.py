"""Where a run's time goes: its speed, the waits for data, evaluating and saving, and the profiler's trace."""

import time

from accelerate import ProfileKwargs

from trainkit.errors import say, say_once
from trainkit.run.metrics import collect
from trainkit.run.state import Interval, Run

WARM_UP_STEPS = 3  # left out of the steady speed and the trace: they allocate, tune and compile
PROFILED_STEPS = 3
MOST_WAITING = 0.1  # the share of the time that may go to waiting for data
LEAST_WAIT = 5.0  # seconds, before which that is not worth a note


def read_clock(run: Run) -> None:
    """Waits for the device. The time since the last reading was training if a step was taken, and else evaluation."""
    collect(run)
    clock = run.clock
    now = time.perf_counter()
    taken = run.progress.step - clock.step
    seconds = now - clock.read_at
    if not taken:
        clock.interval.evaluating += seconds
    elif clock.step - clock.first_step < WARM_UP_STEPS:
        run.progress.seconds_per_step = seconds / taken
    else:
        clock.timed_steps += taken
        clock.timed_seconds += seconds
        run.progress.seconds_per_step = clock.timed_seconds / clock.timed_steps
    if taken:
        clock.interval.steps += taken
        clock.interval.training += seconds
    clock.step = run.progress.step
    clock.read_at = now


def steady_speed(run: Run) -> dict[str, float]:
    """Training examples per second in the steady state, and the bytes of gradients that a process sends."""
    figures: dict[str, float] = {}
    if run.progress.seconds_per_step:
        figures[f"{run.unit}_per_second"] = run.options.batch_size / run.progress.seconds_per_step
    if run.hook_state and run.hook_state.bytes_per_step:
        figures["bytes_sent_per_step"] = run.hook_state.bytes_per_step
    elif sent := _exact_bytes(run):
        figures["bytes_sent_per_step"] = sent
    return figures


def _exact_bytes(run: Run) -> int:
    """By a ring all-reduce of the run's model under DDP. What a hook of the script's own sends is not known."""
    if not any(ddp.module is run.model and not ddp._comm_hooks for ddp in run.replicated):
        return 0
    processes = run.accelerator.num_processes
    whole = sum(parameter.nbytes for parameter in run.model.parameters() if parameter.requires_grad)
    return 2 * (processes - 1) * whole // processes


def close_interval(run: Run) -> dict[str, float]:
    """The timings of a log line."""
    interval = run.clock.interval
    run.clock.interval = Interval()
    figures = steady_speed(run)
    wait_share = 0.0
    if interval.steps:
        figures[f"{run.unit}_per_second"] = run.options.batch_size * interval.steps / interval.training
        wait_share = min(1.0, interval.waiting / interval.training)
    _note_waiting(run, interval)
    return figures | {
        "data_wait_share": wait_share,
        "eval_seconds": interval.evaluating,
        "save_seconds": interval.saving,
        "elapsed_seconds": time.perf_counter() - run.clock.began,
    }


def _note_waiting(run: Run, interval: Interval) -> None:
    clock = run.clock
    if clock.step - interval.steps <= clock.first_step:
        return  # the workers were starting
    clock.waited += interval.waiting
    if clock.waited > max(LEAST_WAIT, MOST_WAITING * clock.timed_seconds):
        fix = "give the job more cores and raise --workers, or keep smaller images on a local disk"
        if hasattr(run.options, "max_device_gib"):
            fix += ". If the images fit the device, raise --max-device-gib"
        say_once(f"note: this run waits for its data for over {MOST_WAITING:.0%} of its time: {fix}")


def profiled_steps(run: Run) -> range:
    """Those after the warm-up, or the last ones of a launch that is too short for that."""
    if not run.options.profile:
        return range(0)
    first = run.clock.first_step
    length = min(run.total_steps - first, run.options.stop_after or run.total_steps, WARM_UP_STEPS + PROFILED_STEPS)
    return range(first + 1, first + length + 1)[-PROFILED_STEPS:]


def start_profiler(run: Run) -> None:
    """Closing `run.clock.profiler` writes the trace."""
    folder = run.folder / "profile"
    run.clock.profiler.callback(say, f"profile: {folder} has a trace for each process, which Perfetto opens")
    run.clock.profiler.enter_context(
        run.accelerator.profile(ProfileKwargs(record_shapes=True, output_trace_dir=folder))
    )
