"""A fork is a new run that begins with a copy of another's checkpoint, and with its logs up to that step."""

import shutil
from pathlib import Path

from trainkit.errors import UserError
from trainkit.run.checkpoints import damage_of, drafting, newest_checkpoint, step_of
from trainkit.run.metrics import stream_rows
from trainkit.run.state import Run
from trainkit.store.files import publish, read_json, replacing


def parent_run(fork: str) -> Path:
    """`fork` names a run, or one of its checkpoints."""
    folder = Path(fork).expanduser().resolve()
    if folder.parent.name == "checkpoints":
        folder = folder.parent.parent
    if not (folder / "run.json").exists():
        raise UserError(f"--fork {fork} is neither a run folder nor one of a run's checkpoints/step-N")
    return folder


def parent_checkpoint(fork: str) -> Path:
    """The one that `fork` names, or else the newest of that run."""
    path = Path(fork).expanduser().resolve()
    checkpoint = newest_checkpoint(path) if path == parent_run(fork) else path
    if checkpoint is None or not checkpoint.is_dir():
        kept = ", ".join(each.name for each in parent_run(fork).glob("checkpoints/step-*")) or "none"
        raise UserError(f"--fork {fork}: there is no such checkpoint (the run has {kept}; see --keep-checkpoints)")
    if damage := damage_of(checkpoint):
        raise UserError(f"--fork {fork} is damaged ({damage}): give another of the run's checkpoints")
    return checkpoint


def copy_from_parent(run: Run, checkpoint: Path) -> None:
    parent = checkpoint.parent.parent
    step = step_of(checkpoint)
    with replacing(run.folder / "metrics.jsonl") as draft, draft.open("wb") as file:
        file.writelines(line for line, row in stream_rows(parent) if row["step"] <= step)

    for source in parent.glob("code/**/*.py"):
        target = run.folder / source.relative_to(parent)
        if not target.exists():
            with replacing(target) as draft:
                shutil.copy(source, draft)

    score = parent / "best" / "score.json"
    if score.exists() and read_json(score)["step"] <= step and not (run.folder / "best").exists():
        _copy_folder(run, parent / "best", run.folder / "best")

    # The checkpoint comes last, since a fork that has one never reads its parent again.
    _copy_folder(run, checkpoint, run.folder / "checkpoints" / f"step-{step}")


def _copy_folder(run: Run, source: Path, target: Path) -> None:
    with drafting(run, target.name) as draft:
        for file in filter(Path.is_file, source.rglob("*")):  # without their modes, as the parent may be read-only
            copy = draft / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        publish(draft, target)
