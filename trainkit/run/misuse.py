"""Warnings for an edited script that leaves out a call on which the promises rest."""

import json
import time

from torch.distributed.fsdp import FSDPModule

from trainkit.errors import UserError, blame, say, say_once
from trainkit.launch.fsdp_config import shard_count
from trainkit.launch.job import on_main
from trainkit.launch.options import compression_flag
from trainkit.run.checkpoints import check_nothing_else_is_sharded, count_checkpointed
from trainkit.run.metrics import start_logs
from trainkit.run.state import Run
from trainkit.store.weights import config_of, save_model


def check_set_up(run: Run) -> None:
    """Before the first step."""
    if shard_count() > 1:
        _check_sharding(run)
    if (compressing := compression_flag(run.options)) and not run.asked_to_compress:
        say(f"warning: {compressing} does nothing, since the script does not call tk.compress_gradients(run, net)")
    if run.save_model is save_model:
        with blame("the model's config cannot be saved as config.json", TypeError):
            json.dumps(config_of(run.model))
    if run.restored is None:
        say("warning: the script does not call tk.resume(run, net) before its loop, so every launch starts at step 1")
        on_main(run.accelerator, _keep_earlier_launch, run)
        start_logs(run, first_step=1)
    elif run.restored != count_checkpointed(run):
        say(
            "warning: something was prepared, registered or compressed after tk.resume, so a resumed run resets it: "
            "call tk.resume last"
        )


def _check_sharding(run: Run) -> None:
    if not isinstance(run.model, FSDPModule):
        raise UserError("the launch config asks for FSDP, and the script does not call tk.shard on its model")
    check_nothing_else_is_sharded(run)
    live = {parameter for model in run.accelerator._models for parameter in model.parameters()}
    groups = [group for optimizer in run.accelerator._optimizers for group in optimizer.param_groups]
    if any(parameter not in live for group in groups for parameter in group["params"]):
        raise UserError("an optimiser was built before tk.shard, so it would train nothing: build it after that call")


def _keep_earlier_launch(run: Run) -> None:
    """Starting again would replace or prune what an earlier launch wrote."""
    if not (run.folder / "checkpoints").exists():
        return
    aside = run.folder / f"not-resumed-{time.time_ns()}"
    aside.mkdir()
    for name in ("metrics.jsonl", "best", "checkpoints"):
        if (run.folder / name).exists():
            (run.folder / name).rename(aside / name)
    say(f"note: the earlier launch's checkpoints are kept in {aside}")


def check_step_ended(run: Run) -> None:
    if not run.progress.step_closed:
        say_once("warning: a step did not reach tk.end_step(run), without which nothing is logged, saved or stopped")
