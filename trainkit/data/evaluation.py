"""Set up the scoring of a saved model: which model, on which images, and into which folder."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator

from trainkit.data.columns import READING_FLAGS
from trainkit.data.index import DataRequest
from trainkit.data.requests import with_model
from trainkit.data.sources import request_for
from trainkit.launch.job import on_main
from trainkit.launch.options import DataOptions, TrainOptions, Values, was_typed, with_preset, with_values
from trainkit.old_runs.runs import read_run_json
from trainkit.run.find import RUNS, own_run
from trainkit.run.outputs import claim_folder, options_digest, output_folder
from trainkit.run.records import read_record, run_of
from trainkit.run.stored import same_place, stored_values
from trainkit.store.files import as_word, digest
from trainkit.store.weights import model_folder


class Evaluation(NamedTuple):
    model: Path
    folder: Path  # claimed, for the output
    options: Any  # with the model's own flip and way of reading data, unless others were typed
    request: DataRequest  # its data then knows which images the model was trained on


def start_evaluation(
    accelerator: Accelerator,
    options: TrainOptions,
    subject: str,
    names: tuple[str, ...] = ("results.json", "confusion.png"),
    locate: Callable[[str], Path] = model_folder,
) -> Evaluation:
    """Return the model, the output folder, the options and the data request of an `--eval-only` or `--predict` job.

    The folder is `--output-dir`, unless that is a run, whose own results must stay: then it lies under the run's
    evaluations/. Without `--data`, a run's model is scored on that run's data. Waits for all processes.

    Args:
        accelerator: the job's.
        options: the trainer's, of which `--init-from` or `--output-dir` names the model.
        subject: the data that is scored or predicted on, which names the folder.
        names: the files that the job will write.
        locate: turns the name of a model into its path.
    """
    saved, home = _model_and_home(accelerator, options, locate)
    predicts = bool(getattr(options, "predict", None))

    is_own_data = False
    if run := run_of(saved):
        stored = stored_values(type(options), read_run_json(run))
        if not was_typed(options, "data") and "data" not in options._origin.inherited:
            if subject == options.data:
                subject = stored["data"]
            options = with_values(options, {"data": stored["data"]})
            options = with_preset(options, {"dataset_dir": stored["dataset_dir"]})
        if not predicts:
            options = with_preset(options, as_read_before(options, stored))
        is_read_alike = all(getattr(options, name) == stored[name] for name in READING_FLAGS)
        is_own_data = is_read_alike and same_place(options.data, stored["data"])

    record = read_record(saved)
    trained_with = {"white_level": record.white_level, "bands": record.bands, "flip": record.flip}
    known = {name: value for name, value in trained_with.items() if value is not None and hasattr(options, name)}
    options = with_preset(options, known)
    request = replace(request_for(options), is_own=is_own_data)
    if accelerator.is_main_process and not predicts:
        request = with_model(request, saved)

    # Any option of the script's own may change a score, as --tta does, though it is free in training.
    own = {name: value for name, value in asdict(options).items() if name not in TrainOptions.__dataclass_fields__}
    own.pop("val_batch_size", None)
    command = digest(saved.resolve(), subject, own, options_digest(options))
    if predicts:
        names = ("predictions.csv", "results.json")
    folder = Path(options.output_dir or home).expanduser()
    if folder in (saved, home):
        folder = home / "evaluations" / f"{saved.name}-{as_word(subject)}-{command[:8]}"
        names = ()  # the folder's name says whose they are
    return Evaluation(saved, on_main(accelerator, claim_folder, folder, names, command), options, request)


def _model_and_home(
    accelerator: Accelerator, options: TrainOptions, locate: Callable[[str], Path]
) -> tuple[Path, Path]:
    """The model's path, and the folder whose evaluations/ its scores belong in."""
    if run := own_run(options):
        # The command that fine-tuned this run names its starting point with --init-from, yet means the run.
        started_from = read_run_json(run)["options"].get("init_from")
        if options.init_from and not same_place(options.init_from, started_from):
            return locate(options.init_from), run
        return locate(str(run)), run

    saved = locate(str(options.init_from or output_folder(accelerator, options)))
    if (saved.parent / "run.json").exists():
        return saved, saved.parent
    return saved, RUNS


def as_read_before(options: DataOptions, stored: Values) -> dict[str, Any]:
    """Return the options by which a run read its pixels, and for its own data also those for its splits and labels.

    Args:
        options: those of the job that scores the run's model.
        stored: the run's own options.
    """
    names = ["white_level", "bands"]
    if same_place(options.data, stored.get("data")):
        names += READING_FLAGS
    return {name: stored[name] for name in names if stored.get(name) is not None}
