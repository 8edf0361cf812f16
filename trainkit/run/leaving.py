"""A script may leave its loop early, as with `break`. The run then ends at that step, if every process has left."""

import time

from torch.distributed import distributed_c10d as c10d

from trainkit.errors import UserError, say
from trainkit.run.checkpoints import save_checkpoint
from trainkit.run.metrics import write_row
from trainkit.run.state import Run
from trainkit.run.timing import close_interval, read_clock

PATIENCE_SECONDS = 60  # for the other processes, beside ten steps' time


def _key(run: Run, rank: int) -> str:
    return f"left/{run.folder}/{run.clock.first_step}/{run.progress.step}/{rank}"


def say_left(run: Run) -> None:
    """Through the store, since a collective would be paired with one of a process that trains on."""
    if run.accelerator.num_processes > 1 and c10d.is_initialized():
        c10d._get_default_store().set(_key(run, run.accelerator.process_index), "")


def _wait_until_all_have_left(run: Run) -> None:
    if run.accelerator.num_processes == 1:
        return
    say_left(run)
    keys = [_key(run, rank) for rank in range(run.accelerator.num_processes)]
    patience = min(PATIENCE_SECONDS + 10 * run.progress.seconds_per_step, 30 * run.options.timeout_minutes)
    deadline = time.monotonic() + patience
    while not c10d._get_default_store().check(keys):
        if time.monotonic() > deadline:
            raise UserError(
                f"only some processes left the loop in step {run.progress.step}. Decide that from values which all of "
                "them have, such as the scores, or call accelerator.set_trigger() and break on "
                "accelerator.check_trigger()"
            )
        time.sleep(0.01)


def end_early(run: Run) -> None:
    """If the loop was left, log and save the last step that was trained. Waits for all processes."""
    progress = run.progress
    if progress.step == run.total_steps and progress.step_closed:
        return
    _wait_until_all_have_left(run)

    is_trained = progress.step in (run.updated_step, run.clock.first_step)
    if not (progress.step_closed or is_trained):  # it left before that step's update
        for steps in run.recorded.values():
            steps.pop(progress.step, None)
        run.recorded = {name: steps for name, steps in run.recorded.items() if steps}
        progress.step -= 1
    progress.step_closed = True
    if progress.scored_step != progress.step:
        say(f"note: step {progress.step} was not evaluated, so the results have no scores. best/ keeps its own")

    read_clock(run)
    if progress.totals or run.row:
        write_row(run, close_interval(run))
    save_checkpoint(run)
    say(f"the script left the loop after step {progress.step} of {run.total_steps}, so the run ends there")
