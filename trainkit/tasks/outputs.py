"""The output folder of a job that trains nothing. No result in it is overwritten by a different one."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator

from trainkit.data.finding import DataRequest
from trainkit.data.sources.listing import READING_FLAGS
from trainkit.errors import UserError, blame, say
from trainkit.launch.job import on_main
from trainkit.launch.options import DataOptions, LaunchOptions, TrainOptions
from trainkit.launch.parsing import with_preset
from trainkit.run.inputs import data_request
from trainkit.run.naming import RUNS, as_word, command_digest, output_folder, same_place, script_name
from trainkit.run.record import read_record, run_of
from trainkit.store.files import digest, read_json, remove_drafts, replacing, set_aside
from trainkit.store.weights import model_folder


def claim_output(accelerator: Accelerator, options: LaunchOptions, names: tuple[str, ...], inputs: str = "") -> Path:
    """The folder for `names`, which only the same command may write again. Waits for all processes.

    `inputs` identifies what the command reads, such as a model's weights. If they have changed, the earlier output is
    moved aside.
    """
    folder = output_folder(accelerator, options)
    return on_main(accelerator, claim_names, folder, names, command_digest(options), inputs)


def claim_names(folder: Path, names: tuple[str, ...], command: str, inputs: str = "") -> Path:
    """A hidden file has a line `command:inputs name` for each name that this script wrote. Empty stands for any."""
    mark = folder / f".{script_name()}-output"
    with blame(f"--output-dir {folder}", OSError, ValueError):
        owners = {}
        if mark.exists():
            lines = [line.partition(" ") for line in mark.read_text().splitlines()]
            owners = {name: owner for owner, _, name in lines if name}
            owners = owners or dict.fromkeys(names, "")  # format 1's mark has no names
        taken = [name for name in (*names, "run.json") if (folder / name).exists()]
        for name in taken:
            if name not in owners or (command and owners[name].partition(":")[0] not in ("", command)):
                raise UserError(f"{folder} already holds {name} from another command: choose another --output-dir")

        owner = f"{command}:{inputs}"
        if command and (stale := [folder / name for name in taken if owners[name] != owner]):
            say(f"note: the earlier output may be of other inputs, and is kept in {set_aside(*stale)}")
        owners |= dict.fromkeys(names, owner)
        with replacing(mark) as draft:
            draft.write_text("".join(f"{each} {name}\n" for name, each in owners.items()))
        remove_drafts(folder)
    return folder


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
    Waits for all processes.
    """
    given = Path(options.output_dir).expanduser() if options.output_dir else None
    if given and (given / "run.json").exists():
        # The command that fine-tuned this run names its starting point with --init-from, yet means the run.
        started_from = read_json(given / "run.json").get("options", {}).get("init_from")
        other = None if same_place(options.init_from, started_from) else options.init_from
        saved = locate(str(other or given))
        home = given
    else:
        saved = locate(str(options.init_from or output_folder(accelerator, options)))
        home = saved.parent if (saved.parent / "run.json").exists() else RUNS

    record = read_record(saved)
    if run := run_of(saved):
        options = with_preset(options, as_read_before(options, read_json(run / "run.json").get("options", {})))
    trained_with = {"white_level": record.white_level, "flip": record.flip}
    known = {name: value for name, value in trained_with.items() if value is not None and hasattr(options, name)}
    options = with_preset(options, known)
    request = replace(data_request(options), manifest=record.manifest, identity=record.data_identity, resumes=False)

    # Any option of the script's own may change a score, as --tta does, though it is free in training.
    own = {name: value for name, value in asdict(options).items() if name not in TrainOptions.__dataclass_fields__}
    own.pop("val_batch_size", None)
    command = digest(saved.resolve(), subject, own, command_digest(options))
    if given is None or given in (saved, home):
        folder = home / "evaluations" / f"{saved.name}-{as_word(subject)}-{command[:8]}"
        return Evaluation(saved, on_main(accelerator, claim_names, folder, (), command), options, request)
    if getattr(options, "predict", None):
        names = ("predictions.csv", "results.json")
    return Evaluation(saved, on_main(accelerator, claim_names, given, names, command), options, request)


def as_read_before(options: DataOptions, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's options: its `--white-level`, and for its own data the other flags that say how to read it."""
    names = ("white_level", *(READING_FLAGS if same_place(options.data, stored.get("data")) else ()))
    return {name: stored[name] for name in names if stored.get(name) is not None}
