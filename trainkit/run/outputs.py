"""Claiming an output folder, so that one job writes to it at a time, and no result is replaced by a different one."""

import fcntl
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from accelerate import Accelerator

from trainkit.data.columns import READING_FLAGS
from trainkit.data.index import DataRequest
from trainkit.data.loading import request_for
from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import script_name
from trainkit.launch.job import on_main
from trainkit.launch.options import (
    DataOptions,
    LaunchOptions,
    Layer,
    TrainOptions,
    layer_of,
    merge_options,
    with_preset,
)
from trainkit.launch.timeouts import limit_waits
from trainkit.old_runs import output_owners, read_run_json
from trainkit.run.find import RUNS, as_word, command_digest, output_folder, same_place
from trainkit.run.options import stored_values
from trainkit.run.training_record import knowing, read_record, run_of
from trainkit.store.files import digest, read_json, remove_drafts, set_aside, write_json
from trainkit.store.weights import model_folder

LOCK = ".run.lock"
OWNERS = ".outputs.json"  # for each name in a folder, the script, the command and the inputs that wrote it
_locks: list[IO[str]] = []  # they belong to the process, and are held for as long as they are open


def claim_output(accelerator: Accelerator, options: LaunchOptions, names: tuple[str, ...], inputs: str = "") -> Path:
    """The folder for `names`, which only the same command may write again. Waits for all processes.

    `inputs` identifies what the command reads, such as a model's weights. If they have changed, the earlier output is
    moved aside.
    """
    folder = output_folder(accelerator, options)
    limit_waits(options.timeout_minutes)  # such a job's set-up ends here
    return on_main(accelerator, claim_folder, folder, names, command_digest(options), inputs)


def claim_folder(folder: Path, names: Collection[str], command: str | None = None, inputs: str = "") -> Path:
    """Lock `folder` until `finish_job`, and refuse it if it holds one of `names` from another command.

    `command` identifies this one, which may then write them again. If `inputs` have changed, they are set aside.
    """
    with blame(f"--output-dir {folder}", OSError, ValueError):
        folder.mkdir(parents=True, exist_ok=True)
        _lock(folder)
        owners = read_json(folder / OWNERS) if (folder / OWNERS).exists() else output_owners(folder)
        owner = [script_name(), command, inputs]
        taken = [name for name in names if (folder / name).exists()]
        taken += ["run.json"] if command is not None and (folder / "run.json").exists() else []
        for name in taken:
            if command is None or owners.get(name, [])[:2] not in (owner[:2], [script_name(), ""]):
                raise UserError(f"{folder} already holds {name} from another command: choose another --output-dir")
        if stale := [folder / name for name in taken if owners[name] != owner]:
            say(f"note: the earlier output may be of other inputs, and is kept in {set_aside(*stale)}")
        if command is not None:
            write_json(folder / OWNERS, owners | dict.fromkeys(names, owner))
        remove_drafts(folder)
    return folder


def _lock(folder: Path) -> None:
    """The system drops this lock when its owner dies, and forked loader workers do not inherit it."""
    lock = (folder / LOCK).open("a")
    _locks.append(lock)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise UserError(f"another launch is writing to {folder}: stop it, or choose another --output-dir") from error
    except OSError as error:
        say(f"warning: {folder} cannot be locked ({error.strerror}), so a second launch into it would not be noticed")


def release_folders() -> None:
    while _locks:
        _locks.pop().close()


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
    """The saved model that the options point to, and a folder for `names`: what the model makes of `subject`.

    That is `--output-dir`, unless it is a run, whose own results must stay: then a folder under its evaluations/.
    Without `--data`, a run's model is scored on that run's data. Waits for all processes.
    """
    given = Path(options.output_dir).expanduser() if options.output_dir else None
    if given and (given / "run.json").exists():
        # The command that fine-tuned this run names its starting point with --init-from, yet means the run.
        started_from = read_run_json(given)["options"].get("init_from")
        other = None if same_place(options.init_from, started_from) else options.init_from
        saved = locate(str(other or given))
        home = given
    else:
        saved = locate(str(options.init_from or output_folder(accelerator, options)))
        home = saved.parent if (saved.parent / "run.json").exists() else RUNS

    record = read_record(saved)
    is_own = False
    if run := run_of(saved):
        stored = stored_values(type(options), read_run_json(run))
        if layer_of(options, "data") < Layer.RUN:
            subject = stored["data"] if subject == options.data else subject
            options = merge_options(options, {Layer.RUN: {name: stored[name] for name in ("data", "dataset_dir")}})
        if not getattr(options, "predict", None):
            options = with_preset(options, as_read_before(options, stored))
        is_own = same_place(options.data, stored["data"]) and all(
            getattr(options, x) == stored[x] for x in READING_FLAGS
        )
    trained_with = {"white_level": record.white_level, "bands": record.bands, "flip": record.flip}
    known = {name: value for name, value in trained_with.items() if value is not None and hasattr(options, name)}
    options = with_preset(options, known)
    request = replace(request_for(options), is_own=is_own)
    if accelerator.is_main_process and not getattr(options, "predict", None):
        request = knowing(request, saved)

    # Any option of the script's own may change a score, as --tta does, though it is free in training.
    own = {name: value for name, value in asdict(options).items() if name not in TrainOptions.__dataclass_fields__}
    own.pop("val_batch_size", None)
    command = digest(saved.resolve(), subject, own, command_digest(options))
    if getattr(options, "predict", None):
        names = ("predictions.csv", "results.json")
    if given is None or given in (saved, home):
        given = home / "evaluations" / f"{saved.name}-{as_word(subject)}-{command[:8]}"
        names = ()  # the folder's name says whose they are
    return Evaluation(saved, on_main(accelerator, claim_folder, given, names, command), options, request)


def as_read_before(options: DataOptions, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's options: those for pixels, and for its own data the other flags that say how to read it."""
    names = ("white_level", "bands", *(READING_FLAGS if same_place(options.data, stored.get("data")) else ()))
    return {name: stored[name] for name in names if stored.get(name) is not None}
