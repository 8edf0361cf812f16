"""What a run leaves for its users: best/, model/ and results.json."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainkit.errors import say
from trainkit.launch.environment import script_name
from trainkit.launch.job import end_job, on_main, real_precision
from trainkit.launch.options import LaunchOptions
from trainkit.run.checkpoints import DRAFTS, drafting
from trainkit.run.checks.scores import check_scored_weights, saved_model
from trainkit.run.code import read_code
from trainkit.run.leaving import end_early
from trainkit.run.links import weights_of_run
from trainkit.run.metrics import ANSWERS, headline, log_evaluation, plain_numbers, stream_rows
from trainkit.run.model_card import CARD, write_card
from trainkit.run.outputs import release_folders
from trainkit.run.replicas import check_weights
from trainkit.run.sharding import gathered, without_sharding
from trainkit.run.state import Run
from trainkit.run.timing import steady_speed
from trainkit.store.files import publish, read_json, write_json
from trainkit.store.known_answer import KNOWN_ANSWER
from trainkit.store.pictures import plot_curves
from trainkit.store.record import save_record


def log_and_keep_best(
    run: Run, scores: Mapping[str, Any], metric: str, *, higher_is_better: bool, prefix: str = "val_"
) -> None:
    """Call `log_evaluation`, and then `keep_best`. Waits for all processes.

    Args:
        run: from `claim_run`.
        scores: the evaluation's metrics by name, the same on every process.
        metric: the one of them that decides which model is best.
        higher_is_better: true for an accuracy, and false for a loss.
        prefix: what their names begin with in the logs.
    """
    log_evaluation(run, scores, prefix)
    keep_best(run, metric, higher_is_better=higher_is_better)


def keep_best(run: Run, metric: str, *, higher_is_better: bool) -> None:
    """Write the model to best/ if the evaluation just logged beats those of every launch. Waits for all processes.

    Args:
        run: from `claim_run`.
        metric: the name of one of that evaluation's scores.
        higher_is_better: true for an accuracy, and false for a loss.
    """
    check_weights(run)
    path = run.folder / "best" / "score.json"
    run.best_by = metric, higher_is_better

    def is_best() -> bool:
        score = run.progress.scores[metric]
        if not path.exists():
            return True
        best = read_json(path)[metric]
        return score > best if higher_is_better else score < best

    if not on_main(run.accelerator, is_best):
        return
    _publish_model(run, "best")
    if run.accelerator.is_main_process:
        scores = {name: value for name, value in run.progress.scores.items() if name != ANSWERS}
        write_json(path, {"step": run.progress.step, **scores})


def _publish_model(run: Run, name: str) -> None:
    check_scored_weights(run)
    model = saved_model(run)
    with gathered([model]):
        if run.accelerator.is_main_process:
            _write_model(run, without_sharding(model), name)


def _write_model(run: Run, model: nn.Module, name: str) -> None:
    target = run.folder / name
    with drafting(run, name) as draft:
        run.save_model(model, draft)
        save_record(run.record, draft)
        if not (draft / CARD).exists():
            write_card(run, model, draft)
        if not target.exists():
            publish(draft, target)
            return
        # The folder stays whole while its files are replaced one by one. Only the known answer depends on the weights,
        # so it goes first and comes back last.
        (target / KNOWN_ANSWER).unlink(missing_ok=True)
        files = [path for path in draft.rglob("*") if path.is_file()]
        for file in sorted(files, key=lambda file: file.name == KNOWN_ANSWER):
            publish(file, target / file.relative_to(draft))


def finish_run(run: Run, **figures: Any) -> None:
    """Write model/, the curves, and last of all results.json, which marks the run as finished. Waits for all processes.

    If the script has left the loop, as early stopping does, the run ends at that step.

    Args:
        run: from `claim_run`.
        figures: further entries of results.json, beside the last evaluation's scores.
    """
    end_early(run)
    _publish_model(run, "model")
    if run.accelerator.is_main_process:
        rows = (row for _, row in stream_rows(run.folder))
        plot_curves(rows, run.folder / "pictures" / "curves.png")
        shutil.rmtree(run.folder / DRAFTS, ignore_errors=True)

    step = run.progress.step
    scores = run.progress.scores if run.progress.scored_step == step else {}  # earlier ones are of other weights
    results = {**scores, **steady_speed(run), **plain_numbers(figures), "steps": step}
    if step < run.total_steps:
        results["planned_steps"] = run.total_steps
    results["micro_batches"] = run.micro_batches
    if run.progress.gathers:
        results["gathered_batch"] = run.options.batch_size // run.options.grad_accum
    weights = weights_of_run(run.folder, {}) if run.accelerator.is_main_process else {}
    fingerprints: dict[str, Any] = {f"{name}_weights": value for name, value in weights.items() if value}
    finish_job(run.accelerator, run.options, run.folder, results | run.bad_images.counts(), **fingerprints)
    if run.best_by and run.accelerator.is_main_process:
        _say_if_best_is_better(run, scores, *run.best_by)


def _say_if_best_is_better(run: Run, scores: Mapping[str, Any], metric: str, higher_is_better: bool) -> None:
    best = read_json(run.folder / "best" / "score.json")
    if metric in scores and best[metric] != scores[metric] and (best[metric] > scores[metric]) == higher_is_better:
        say(
            f"{run.folder / 'best'}, of step {best['step']:,}, beats {run.folder / 'model'}: {metric} "
            f"{best[metric]:.4g} against {scores[metric]:.4g}"
        )


def finish_job(
    accelerator: Accelerator,
    options: LaunchOptions,
    folder: Path,
    results: Mapping[str, Any],
    name: str = "results.json",
    link: Any = None,
    **fingerprints: str,
) -> None:
    """Write and print a job's results with its settings, and unlock its folder. Waits for all processes.

    Args:
        accelerator: the job's.
        options: they are recorded as the `settings`.
        folder: from `claim_output`.
        results: the metrics by name.
        name: that of the file.
        link: from `link_to_model`, for a job that has used a saved model.
        fingerprints: those of the job's inputs, such as `model` and `data`.
    """
    if accelerator.is_main_process:
        settings = {"script": script_name(), "precision": real_precision(accelerator), **asdict(options)}
        del settings["output_dir"]
        settings["fingerprints"] = {"code": read_code().fingerprint, **fingerprints}
        settings["typed"] = options._origin.words
        if link:
            settings["link"] = link
        content = {**results, "num_processes": accelerator.num_processes}
        if ANSWERS in content:
            write_json(folder / "answers.json", content.pop(ANSWERS))
        content["settings"] = json.loads(json.dumps(settings, default=str))
        write_json(folder / name, content, keep=name == "results.json")
    say(f"results: {headline(results)}")
    say(f"written to {folder / name}")
    release_folders()
    accelerator.wait_for_everyone()
    end_job(accelerator)
