"""The run folder: what is written when a run starts, when it has a best model, and when it ends."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from torch import nn

from trainkit.data.index import Index, read_index, save_index
from trainkit.data.sets import ImageData
from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import command_with, script_name
from trainkit.launch.job import end_job, on_main, real_precision
from trainkit.launch.options import LaunchOptions, Layer, TrainOptions, defaults_of, layer_of
from trainkit.old_runs import has_identity, read_run_json, remove_indexes_of_models
from trainkit.run.accuracy import ANSWERS
from trainkit.run.checkpoints import DRAFTS, drafting, list_checkpoints, step_of
from trainkit.run.code import Code, fingerprint_of, git_facts, keep_code, read_code
from trainkit.run.find import output_folder
from trainkit.run.forks import copy_from_parent, parent_checkpoint
from trainkit.run.history import extended_history, parent_record
from trainkit.run.metrics import headline, stream_rows
from trainkit.run.micro_batches import keep_micro_batches, say_batch
from trainkit.run.options import check_fork, check_same_run, first_precision, request_of
from trainkit.run.outputs import claim_folder, release_folders
from trainkit.run.replicas import check_weights
from trainkit.run.sharding import gathered
from trainkit.run.state import Run
from trainkit.run.timing import steady_speed
from trainkit.run.trackers import check_trackers
from trainkit.run.training_record import record_of
from trainkit.store.cache import is_writable
from trainkit.store.files import FORMAT_VERSION, publish, read_json, set_aside, write_json
from trainkit.store.pictures import plot_curves
from trainkit.store.record import save_record
from trainkit.store.weights import class_name, config_of, model_fingerprint
from trainkit.version import VERSION

OUR_NAMES = ("metrics.jsonl", "results.json", "checkpoints", "model", "best", "finished", "pictures", "logs", DRAFTS)
LIBRARIES = ("torch", "torchvision", "accelerate", "transformers", "datasets", "safetensors", "numpy", "pillow")


class RunFinished(SystemExit):
    """The run is finished already. A script exits with 0, and a loop over runs can catch this and go on."""

    def __init__(self, folder: Path) -> None:
        super().__init__(0)
        self.folder = folder


def start_run(
    accelerator: Accelerator,
    options: TrainOptions,
    model: nn.Module,
    total_steps: int,
    steps_per_epoch: int,
    data: ImageData | str,
    *,
    flip: bool | None = None,
    sources: Mapping[str, str] | None = None,
    asked: Mapping[str, Any] | None = None,
) -> Run:
    """Claim the run folder, new or to be resumed, and say what will run. Waits for all processes.

    `data` is from `load_data`, or is any text that changes with your own data. `flip` says whether training mirrors
    images. `sources` are other models' fingerprints, by their option; that of `init_from` is `model`'s by default.
    `asked` are options that the script has completed from the data, as they were before. Raises RunFinished.
    """
    check_trackers(options.report_to)
    folder = output_folder(accelerator, options)
    run = Run(accelerator, options, folder, model, total_steps, steps_per_epoch)
    run.record = record_of(data, flip)
    run.sources = dict(sources or {})
    is_wanted = options.init_from and "init_from" not in run.sources and not (options.fork or list_checkpoints(folder))
    if on_main(accelerator, bool, is_wanted):
        run.sources["init_from"] = model_fingerprint(model)
    index = None
    if isinstance(data, ImageData):
        index = data.index
        run.bad_images = data.train.bad | data.val.bad
    is_new_fork = on_main(accelerator, bool, options.fork and not list_checkpoints(folder))
    inherited = on_main(accelerator, parent_checkpoint, options.fork) if is_new_fork else None
    keep_micro_batches(run, [inherited] if inherited else list_checkpoints(folder))
    with blame(f"--output-dir {folder}", OSError):
        finished = on_main(accelerator, _open_folder, run, index, asked or {}, inherited)
    if finished:
        end_job(accelerator)
        release_folders()
        raise RunFinished(folder)
    if not (folder / "run.json").exists():
        raise UserError(f"not every machine sees {folder}: put --output-dir on a file system that they share")

    say_batch(run)
    say(f"model: {class_name(model)}, {sum(p.numel() for p in model.parameters()):,} parameters")
    say(f"run: {total_steps:,} steps, in {folder}")
    return run


def _open_folder(run: Run, index: Index | None, asked: Mapping[str, Any], inherited: Path | None) -> bool:
    """Claim the folder, check it against this launch and write run.json. True if there is nothing left to do.

    `inherited` is the checkpoint that a new fork begins with.
    """
    folder = run.folder
    path = folder / "run.json"
    code = read_code()
    identity = run.record.data_identity
    parent = None
    stored: dict[str, Any] = {}
    if inherited:  # before the folder is made, so that a refusal leaves nothing
        stored = read_run_json(inherited.parent.parent)
        identity = _identity_in(stored, run, index)
        check_fork(run, stored, same_data=stored["data_identity"] == identity)
        parent = parent_record(run, stored, inherited)

    claim_folder(folder, () if path.exists() else OUR_NAMES)
    if path.exists():
        own = read_run_json(folder)
        identity = _identity_in(own, run, index)
        check_same_run(run, own, same_data=own["data_identity"] == identity)
        _compare_code(run, own, code)
        shutil.rmtree(folder / DRAFTS, ignore_errors=True)
        if _is_finished(run, code):
            return True
        stored = stored or own
        parent = parent or own["parent"]

    step = max(map(step_of, [inherited] if inherited else list_checkpoints(folder)), default=0)
    if stored:
        _say_changes(run, stored)
    if step:
        run.sources.pop("init_from", None)  # it has not been read again
        run.sources |= stored["sources"]
    keep_code(code, folder)
    description = {
        "format_version": FORMAT_VERSION,
        "script": script_name(),
        "script_copy": code.script_copy,
        "code": code.fingerprint,
        "command": shlex.join(command_with(*run.options._words)),
        "parent": parent,
        "options": asdict(run.options),
        "defaults": defaults_of(run.options),
        "request": request_of(run.options),
        "asked": asked,
        "model_config": _plain_config(run.model),
        "data_identity": identity,
        "data_fingerprint": run.record.data_fingerprint,
        "sources": run.sources,
        "history": extended_history(run, stored, step, code.fingerprint, parent),
        "total_steps": run.total_steps,
        "precision": real_precision(run.accelerator),
        "versions": {"accelerate-vision": VERSION} | {name: version(name) for name in LIBRARIES},
        **git_facts(),
    }
    write_json(path, description)
    if index and not ((kept := read_index(folder)) and np.array_equal(kept.names, index.names)):
        save_index(index, folder)
    if inherited:
        copy_from_parent(run, inherited)
        say(f"forked from {inherited}")
    remove_indexes_of_models(folder)
    _rehearse_ending(run)
    return False


def _identity_in(stored: Mapping[str, Any], run: Run, index: Index | None) -> str:
    """That of this launch's data. If it is a stored run's, it has whatever the script that began that run added."""
    is_same = stored["data_fingerprint"] == run.record.data_fingerprint
    if index and (is_same or has_identity(stored["data_identity"], run.record.data_identity)):
        return stored["data_identity"]
    return run.record.data_identity


def _compare_code(run: Run, stored: Mapping[str, Any], code: Code) -> None:
    if not code.files:
        say("note: a notebook's code cannot be compared with that which began this run, so it counts as other code")
        return
    script_alone = fingerprint_of(dict(list(code.files.items())[:1]))  # all that an earlier release kept
    if stored["script_copy"] and stored["code"] not in (code.fingerprint, script_alone):
        say(
            f"warning: {sys.argv[0]} has changed since it trained this run, or a module that it imports has; its text "
            f"then is {run.folder / stored['script_copy']}. To train the new code from the start, use a new "
            "--output-dir"
        )


def _say_changes(run: Run, stored: Mapping[str, Any]) -> None:
    if stored["total_steps"] != run.total_steps:
        say(
            f"note: the run's length changes from {stored['total_steps']} to {run.total_steps} steps. The schedule "
            "is laid out again over the new length, so the learning rate may jump, and the result is not that of "
            "a run with this length from the start"
        )
    is_chosen = run.options.mixed_precision or run.options._precision or layer_of(run.options, "output_dir") > Layer.RUN
    if not is_chosen and first_precision(stored) != real_precision(run.accelerator):  # it was found too late for that
        raise UserError(f"this run began in {first_precision(stored)}: to keep that, add --output-dir {run.folder}")
    if stored["precision"] != real_precision(run.accelerator):
        say(f"note: this run was last launched in {stored['precision']}")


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
        shutil.rmtree(draft)


def _is_finished(run: Run, code: Code) -> bool:
    """Of a run that is to be extended, the models and results are copied aside before it counts as unfinished."""
    path = run.folder / "results.json"
    if not path.exists():
        return False
    results = read_json(path)
    if "steps" not in results or results.get("settings", {}).get("script", script_name()) != script_name():
        say(f"note: {path} is another job's, and is kept in {set_aside(path)}")
        return False
    steps = results["steps"]
    if run.total_steps <= steps and not code.files:
        raise UserError(f"{run.folder} holds a finished run, perhaps of other cells: use a new --output-dir")
    if run.total_steps <= steps:
        say(f"{run.folder} is finished, after {steps} steps. A greater --epochs or --max-steps extends it")
        return True
    if not list_checkpoints(run.folder):
        raise UserError(f"{run.folder} has no checkpoint to extend: start a new run with --init-from {run.folder}")
    target = run.folder / "finished" / f"step-{steps}"
    if not target.exists():
        with drafting(run, "finished") as draft:
            shutil.copy2(path, draft)
            for name in ("model", "best"):
                if (run.folder / name).exists():
                    shutil.copytree(run.folder / name, draft / name)
            publish(draft, target)
    path.unlink()
    say(f"extending a finished run; its model and results are kept in {target}")
    return False


def keep_best(run: Run, metric: str, *, higher_is_better: bool) -> None:
    """Write the model to best/ if the evaluation just logged beats every earlier one, in any launch."""
    check_weights(run)
    path = run.folder / "best" / "score.json"

    def is_best() -> bool:
        score = run.progress.scores[metric]
        best = read_json(path)[metric] if path.exists() else None
        return best is None or (score > best if higher_is_better else score < best)

    if on_main(run.accelerator, is_best):
        _publish_model(run, "best")
        if run.accelerator.is_main_process:
            scores = {name: value for name, value in run.progress.scores.items() if name != ANSWERS}
            write_json(path, {"step": run.progress.step, **scores})


def _publish_model(run: Run, name: str) -> None:
    model = run.model if run.model_to_save is None else run.model_to_save
    with gathered([model]):
        if run.accelerator.is_main_process:
            _write_model(run, model, name)


def _write_model(run: Run, model: nn.Module, name: str) -> None:
    with drafting(run, name) as draft:
        run.save_model(model, draft)
        save_record(run.record, draft)
        if not (run.folder / name).exists():
            publish(draft, run.folder / name)
            return
        # Only the weights differ, so the folder is whole at every moment.
        for file in list(filter(Path.is_file, draft.rglob("*"))):
            publish(file, run.folder / name / file.relative_to(draft))


def finish_run(run: Run, **figures: Any) -> None:
    """Write model/, the curves, and last of all results.json, which marks the run as finished. Ends the job."""
    _publish_model(run, "model")
    if run.accelerator.is_main_process:
        rows = (row for _, row in stream_rows(run.folder))
        plot_curves(rows, run.folder / "pictures" / "curves.png")
        shutil.rmtree(run.folder / DRAFTS, ignore_errors=True)
    results = {**run.progress.scores, **steady_speed(run), **figures, "steps": run.total_steps}
    results["micro_batches"] = run.accelerator.num_processes * run.options.grad_accum
    if run.progress.gathers:
        results["gathered_batch"] = run.options.batch_size // run.options.grad_accum
    finish_job(run.accelerator, run.options, run.folder, results | run.bad_images.counts())


def finish_job(
    accelerator: Accelerator,
    options: LaunchOptions,
    folder: Path,
    results: Mapping[str, Any],
    name: str = "results.json",
    **fingerprints: str,
) -> None:
    """Write and print a job's results, with its settings and its inputs' fingerprints. Waits for all processes."""
    if accelerator.is_main_process:
        settings = {"script": script_name(), "precision": real_precision(accelerator), **asdict(options)}
        del settings["output_dir"]
        settings["fingerprints"] = {"code": read_code().fingerprint, **fingerprints}
        whole = {**results, "num_processes": accelerator.num_processes}
        if ANSWERS in whole:
            write_json(folder / "answers.json", whole.pop(ANSWERS))
        whole["settings"] = json.loads(json.dumps(settings, default=str))
        write_json(folder / name, whole, keep=name == "results.json")
    say(f"results: {headline(results)}")
    say(f"written to {folder / name}")
    release_folders()
    accelerator.wait_for_everyone()
    end_job(accelerator)
