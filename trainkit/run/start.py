"""Claim the run folder, check this launch against the run that it holds, and write run.json."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from accelerate import Accelerator
from torch import nn

from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import command_with, program_name, script_name, shard_count
from trainkit.launch.job import end_job, on_main, real_precision
from trainkit.launch.options import RunOptions, Values, defaults_of, was_typed
from trainkit.old_runs.runs import has_identity, read_run_json, remove_indexes_of_models
from trainkit.run.bad_images import Tally
from trainkit.run.batches import run_length
from trainkit.run.checkpoints import DRAFTS, drafting, list_checkpoints, step_of
from trainkit.run.code import Code, changed_files, copy_code, read_code
from trainkit.run.find import fresh_folder, resumed_run, stop_with_both_commands
from trainkit.run.forks import copy_from_parent, parent_checkpoint
from trainkit.run.git import git_facts
from trainkit.run.history import extended_history, parent_record
from trainkit.run.micro_batches import keep_micro_batches, say_batch
from trainkit.run.outputs import claim_folder, output_folder, release_folders
from trainkit.run.repeats import check_repeat
from trainkit.run.sharding import shard
from trainkit.run.state import Run
from trainkit.run.stored import check_fork, check_same_run, request_of
from trainkit.run.trackers import check_trackers
from trainkit.store.cache import is_writable
from trainkit.store.files import FORMAT_VERSION, publish, read_json, replacing, set_aside, write_json
from trainkit.store.fingerprints import is_same_data
from trainkit.store.known_answer import save_known_answer
from trainkit.store.pictures import plot_curves
from trainkit.store.record import TrainingRecord
from trainkit.store.weights import class_name, config_of, load_weights, model_fingerprint
from trainkit.transcript import save_transcript
from trainkit.version import VERSION

OUR_NAMES = ("metrics.jsonl", "results.json", "checkpoints", "model", "best", "finished", "pictures", "logs", DRAFTS)
LIBRARIES = ("torch", "torchvision", "accelerate", "transformers", "datasets", "safetensors", "numpy", "pillow")


class RunFinished(SystemExit):
    """The run is finished already. A script exits with 0, and a loop over runs can catch this and go on."""

    def __init__(self, folder: Path) -> None:
        super().__init__(0)
        self.folder = folder


class DescribedData(Protocol):
    """A dataset that can say more about itself than its fingerprint, as ImageData can."""

    def training_record(self, flip: bool | None) -> TrainingRecord: ...
    def bad_images(self) -> Tally: ...
    def files_for_run(self, folder: Path) -> dict[str, bytes]:
        """What the run folder must gain, by name, so that a later launch finds the same examples."""


def needs_first_weights(accelerator: Accelerator, options: RunOptions) -> bool:
    """Say whether this process should read `--init-from`.

    It need not if a checkpoint will supply the weights, so a run resumes even when that model is gone. Under sharding
    only the main process should, since `shard` shares its weights out.

    Args:
        accelerator: the job's.
        options: from `parse_options`.
    """
    if resumed_run(options):
        return False
    return shard_count() == 1 or accelerator.is_main_process


def init_model(
    accelerator: Accelerator, options: RunOptions, model: nn.Module, blocks: Iterable[nn.Module] = ()
) -> None:
    """Load any `--init-from` into a new run's model, and `shard` it under an FSDP config. Waits for all processes.

    Args:
        accelerator: the job's.
        options: from `parse_options`.
        model: as it was built, before the optimiser is.
        blocks: the parts of it that FSDP gathers in turn.
    """
    if options.init_from and needs_first_weights(accelerator, options):
        load_weights(model, options.init_from)
    shard(accelerator, model, blocks)


def claim_run(
    accelerator: Accelerator,
    options: RunOptions,
    model: nn.Module,
    train: Sized,
    data: DescribedData | str,
    **settings: Any,
) -> Run:
    """Call `start_run` with the length that the options give for a training set. Waits for all processes.

    Args:
        accelerator: the job's.
        options: from `set_up_training`.
        model: the model to train, before `prepare`.
        train: the training set, of which only the length is used.
        data: from `load_splits`, or the fingerprint of your own data.
        settings: the keyword arguments of `start_run`.
    """
    total_steps, steps_per_epoch = run_length(options, len(train))
    return start_run(accelerator, options, model, total_steps, steps_per_epoch, data, **settings)


def start_run(
    accelerator: Accelerator,
    options: RunOptions,
    model: nn.Module,
    total_steps: int,
    steps_per_epoch: int,
    data: DescribedData | str,
    *,
    flip: bool | None = None,
    sources: Mapping[str, str] | None = None,
    asked: Values | None = None,
) -> Run:
    """Claim the run folder, new or to be resumed, and print what will run. Waits for all processes.

    Args:
        accelerator: the job's.
        options: from `set_up_training`.
        model: the model to train, before `prepare`.
        total_steps: optimiser steps in the whole run.
        steps_per_epoch: those between evaluations, unless `--eval-every` is given.
        data: from `load_splits`, or any text that changes with your own data, such as its `files_fingerprint`.
        flip: whether training mirrors images, which a later evaluation wants to know.
        sources: the fingerprints of other models that the run uses, by their option. That of `init_from` is taken
            from `model` by default.
        asked: options that the script has completed from the data, as they were before that. A resume gets these.

    Raises:
        RunFinished: if the folder holds this run, and it has all its steps.
    """
    check_trackers(options.report_to)
    folder = output_folder(accelerator, options)
    run = Run(accelerator, options, folder, model, total_steps, steps_per_epoch, sources=dict(sources or {}))
    if isinstance(data, str):
        run.record = TrainingRecord(data_fingerprint=data, data_identity=data, flip=flip)
    else:
        run.record = data.training_record(flip)
        run.bad_images = data.bad_images()

    # The main process decides, since another machine may see the folder's files late.
    checkpoints = on_main(accelerator, list_checkpoints, folder)
    inherited = None
    if options.fork and not checkpoints:
        inherited = on_main(accelerator, parent_checkpoint, options.fork)
        checkpoints = [inherited]
    needs_fingerprint = options.init_from and not checkpoints and "init_from" not in run.sources
    if on_main(accelerator, bool, needs_fingerprint):  # all processes take part in it under sharding
        run.sources["init_from"] = model_fingerprint(model)
    keep_micro_batches(run, checkpoints)

    with blame(f"--output-dir {folder}", OSError):
        is_finished = on_main(accelerator, _open_folder, run, data, asked or {}, inherited)
    if is_finished:
        end_job(accelerator)
        release_folders()
        raise RunFinished(folder)
    if not (folder / "run.json").exists():
        raise UserError(f"not every machine sees {folder}: put --output-dir on a file system that they share")

    say_batch(run)
    say(f"model: {class_name(model)}, {sum(p.numel() for p in model.parameters()):,} parameters")
    say(f"run: {total_steps:,} steps, in {folder}")
    return run


def _open_folder(run: Run, data: DescribedData | str, asked: Values, inherited: Path | None) -> bool:
    """The main process's part of `start_run`. Returns true if the run is finished.

    `inherited` is the checkpoint that a new fork begins with.
    """
    folder = run.folder
    origin = run.options._origin
    code = read_code()
    is_new = not (folder / "run.json").exists()
    before: Values = {}  # the run.json that this launch goes on from
    lineage: dict[str, Any] = {"key": origin.run_key, "parent": None, "repeat_of": None, "launches": []}

    # These come before the folder is made, so that a refusal leaves nothing.
    if origin.is_repeat and "data_identity" in origin.stored and is_new:
        lineage["repeat_of"] = check_repeat(run, code, _has_data_of(run, origin.stored))
    if inherited:
        before = read_run_json(inherited.parent.parent)
        check_fork(run, before, _has_data_of(run, before))
        lineage["parent"] = parent_record(run, before, inherited)

    claim_folder(folder, OUR_NAMES if is_new else ())
    if (folder / "run.json").exists():
        own = read_run_json(folder)
        check_same_run(run, own, _has_data_of(run, own))
        finished_steps = _finished_steps(run)
        if finished_steps is not None and _planned_steps(run) >= run.total_steps:
            _check_finished_code(run, own, code)
            say(f"{folder} is finished, after {finished_steps} steps. A greater --epochs or --max-steps extends it")
            return True
        _check_unfinished_code(run, own, code)
        shutil.rmtree(folder / DRAFTS, ignore_errors=True)
        if finished_steps is not None:
            _keep_finished_results(run, finished_steps)
        before = before or own
        lineage["parent"] = lineage["parent"] or own["parent"]
        lineage["repeat_of"] = own["repeat_of"]
        lineage["launches"] = own["launches"]
        if was_typed(run.options, "output_dir"):  # such a command need not have the options that named the folder
            lineage["key"] = own["key"]

    save_transcript(folder / "log.txt")
    if before:
        _say_changes(run, before)
    checkpoints = [inherited] if inherited else list_checkpoints(folder)
    step = max(map(step_of, checkpoints), default=0)
    _write_run_json(run, code, asked, before, lineage, step)
    if not isinstance(data, str):
        for name, content in data.files_for_run(folder).items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
    if inherited:
        copy_from_parent(run, inherited)
        say(f"forked from {inherited}")
    remove_indexes_of_models(folder)
    _rehearse_ending(run)
    return False


def _has_data_of(run: Run, stored: Values) -> bool:
    record = run.record
    if not record.images_fingerprint:  # a script's own data, which is known by one text
        return is_same_data(stored["data_identity"], record.data_identity)
    if is_same_data(stored["data_fingerprint"], record.data_fingerprint):
        return True
    return has_identity(stored["data_identity"], record.data_identity)  # a few of its files have changed


def _finished_steps(run: Run) -> int | None:
    """None unless the run has its results."""
    path = run.folder / "results.json"
    if not path.exists():
        return None
    results = read_json(path)
    script = results.get("settings", {}).get("script", script_name())
    if "steps" not in results or script not in (script_name(), program_name()):
        say(f"note: {path} is another job's, and is kept in {set_aside(path)}")
        return None
    return results["steps"]


def _planned_steps(run: Run) -> int:
    """Of a finished run. They are more than it took, if its script left the loop."""
    results = read_json(run.folder / "results.json")
    return results.get("planned_steps", results["steps"])


def _check_finished_code(run: Run, stored: Values, code: Code) -> None:
    """Or the results of the old code would pass for those of the new."""
    if not code.files:
        raise UserError(f"{run.folder} holds a finished run, perhaps of other cells: use a new --output-dir")
    if edited := changed_files(stored, code):
        raise UserError(
            f"{run.folder} holds a finished run of other code: {edited[0]} has changed since then.\n"
            "To train the new code, use a new --output-dir, or leave that flag out."
        )


def _check_unfinished_code(run: Run, stored: Values, code: Code) -> None:
    """A run goes on with other code only if the user has named its folder."""
    if not code.files:
        say("note: a notebook's code cannot be compared with that which began this run, so it counts as other code")
    edited = changed_files(stored, code)
    if not edited:
        return
    if not was_typed(run.options, "output_dir"):  # a module that was imported after the folder was chosen
        words = run.options._origin.words
        stop_with_both_commands(f"{edited[0]} has changed since it trained", run.folder, fresh_folder(False), words)
    say(f"note: {edited[0]} has changed since it trained this run, which keeps its options and records the change")


def _keep_finished_results(run: Run, steps: int) -> None:
    """Before a run is extended, its models and results are copied aside. Only then does it count as unfinished."""
    if not list_checkpoints(run.folder):
        raise UserError(f"{run.folder} has no checkpoint to extend: start a new run with --init-from {run.folder}")
    target = run.folder / "finished" / f"step-{steps}"
    if not target.exists():
        with drafting(run, "finished") as draft:
            shutil.copy2(run.folder / "results.json", draft)
            for name in ("model", "best"):
                if (run.folder / name).exists():
                    shutil.copytree(run.folder / name, draft / name)
            publish(draft, target)
    (run.folder / "results.json").unlink()
    say(f"extending a finished run; its model and results are kept in {target}")


def _say_changes(run: Run, stored: Values) -> None:
    if stored["total_steps"] != run.total_steps:
        say(
            f"note: the run's length changes from {stored['total_steps']} to {run.total_steps} steps. The schedule "
            "is laid out again over the new length, so the learning rate may jump, and the result is not that of "
            "a run with this length from the start"
        )
    if stored["precision"] != real_precision(run.accelerator):
        say(f"note: this run was last launched in {stored['precision']}")


def _write_run_json(run: Run, code: Code, asked: Values, before: Values, lineage: Values, step: int) -> None:
    """`before` is the run.json that this launch goes on from at `step`, or empty."""
    options = run.options
    if step:
        run.sources.pop("init_from", None)  # it has not been read again
        run.sources |= before["sources"]
    command = command_with(*options._origin.words)
    launch = {"time": datetime.now().astimezone().isoformat(timespec="seconds"), "from_step": step, "command": command}
    description = {
        "format_version": FORMAT_VERSION,
        "script": script_name(),
        "script_copy": copy_code(code, run.folder),
        "code": code.fingerprint,
        "code_files": code.fingerprints,
        "command": command,
        **lineage,
        "launches": [*lineage["launches"], launch],
        "options": asdict(options),
        "defaults": defaults_of(options),
        "request": request_of(options, asked),
        "architecture": class_name(run.model),
        "model_config": _plain_config(run.model),
        "data_identity": before.get("data_identity", run.record.data_identity),
        "data_fingerprint": run.record.data_fingerprint,
        "sources": run.sources,
        "history": extended_history(run, before, step, code.fingerprint, lineage["parent"]),
        "total_steps": run.total_steps,
        "precision": real_precision(run.accelerator),
        "versions": {"accelerate-vision": VERSION} | {name: version(name) for name in LIBRARIES},
        **git_facts(),
    }
    write_json(run.folder / "run.json", description)


def _plain_config(model: nn.Module) -> dict[str, Any]:
    """Empty if JSON cannot hold it, which a script with its own `save_model` need not mind."""
    with suppress(TypeError):
        return json.loads(json.dumps(config_of(model)))
    return {}


def _rehearse_ending(run: Run) -> None:
    """What would fail after the last step should fail before the first."""
    for name in ("checkpoints", "model", "best", "pictures", "logs"):
        path = run.folder / name
        if os.path.lexists(path) and not (path.is_dir() and is_writable(path)):
            raise UserError(f"{path} should be a folder that can be written: move it away, and run the same command")
    with drafting(run, "rehearsal") as draft:
        plot_curves([{"step": 1, "loss": 1.0}], draft / "curves.png")
        if shard_count() == 1:  # the main process cannot call a sharded model alone
            save_known_answer(run.model, draft)
        shutil.rmtree(draft)
