"""Accelerate's trackers, under a project and a run name, and continued when the run resumes."""

import threading
import uuid
from dataclasses import asdict
from typing import Any

from accelerate.tracking import filter_trackers

from trainkit.errors import blame, say
from trainkit.run.state import Run
from trainkit.store.files import read_json, write_json

STORED = "tracker.json"  # in the run folder
# Those that choose a run's id themselves: the argument that takes it back, and how to read it.
OWN_IDS: dict[str, Any] = {
    "mlflow": ("run_id", lambda run: run.info.run_id),
    "aim": ("run_hash", lambda run: run.hash),
    "clearml": ("continue_last_task", lambda task: task.id),
}


def check_trackers(names: list[str]) -> None:
    for name in names:
        with blame(f"--report-to {name}"):
            if name != "none" and not filter_trackers([name], "."):
                raise ValueError("its package is not installed")


def start_trackers(run: Run, first_step: int) -> None:
    """On the main process. A run that starts from its first step again is a new one to them."""
    accelerator = run.accelerator
    options = run.options
    path = run.folder / STORED
    resumed = first_step > 1 and path.exists()
    if resumed:
        known = read_json(path)
        run.tracked_until = max(run.tracked_until, known.get("until", 0))
    else:
        known = {"project": options.project, "name": options.run_name, "id": uuid.uuid4().hex, "own_ids": {}}
        run.tracked_until = 0
    known["until"] = run.tracked_until
    if options.project not in (None, known["project"]) or options.run_name not in (None, known["name"]):
        say("note: a resumed run keeps the --project and --run-name that it began with")

    # The folder names the project, or within a project that was given, the run.
    folder_name = run.folder.resolve().name
    project = known["project"] or folder_name
    name = known["name"]
    if known["project"] and not name:
        name = folder_name

    accelerator.project_configuration.logging_dir = str(run.folder / "logs")
    wanted = [kind for kind in options.report_to if kind != "none"]
    accelerator.log_with = filter_trackers(wanted, accelerator.logging_dir)
    threading.excepthook = _unless_tensorboards
    accelerator.init_trackers(project, init_kwargs=_init_kwargs(known, name, first_step, resumed))
    for tracker in accelerator.trackers:
        if tracker.name in OWN_IDS:
            _, read_id = OWN_IDS[tracker.name]
            known["own_ids"][tracker.name] = read_id(tracker.tracker)
        if name and tracker.name == "comet_ml":
            tracker.tracker.set_name(name)
        if name and tracker.name == "aim":
            tracker.tracker.name = name
        # TensorBoard would show the options as one more, empty run, and the others refuse to have one changed.
        if tracker.name != "tensorboard" and not resumed:
            tracker.store_init_configuration({key: str(value) for key, value in asdict(options).items()})
    if set(wanted) - {"tensorboard"} or options.project:
        write_json(path, known)


def _unless_tensorboards(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer raises its thread's error again at our next call, which then reports a full disk."""
    if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
        threading.__excepthook__(failure)


def _init_kwargs(known: dict[str, Any], name: str | None, first_step: int, resumed: bool) -> dict[str, dict[str, Any]]:
    """For each tracker, the arguments that name a run and continue it."""
    settings: dict[str, dict[str, Any]] = {
        "tensorboard": {"purge_step": first_step},
        "wandb": {"name": name, "id": known["id"], "resume": "allow"},
        "swanlab": {"experiment_name": name, "id": known["id"][:21], "resume": "allow"},
        "trackio": {"name": name or f"run-{known['id'][:8]}", "resume": "allow"},
        "comet_ml": {"experiment_key": known["id"]},
        "mlflow": {"run_name": name},
        "clearml": {"task_name": name} if name else {},
        "dvclive": {"resume": resumed},
        "aim": {},
    }
    for kind, own_id in known["own_ids"].items():
        argument, _ = OWN_IDS[kind]
        settings[kind][argument] = own_id
    return settings
