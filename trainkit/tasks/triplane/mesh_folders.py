"""Which meshes of a folder are objects, and the folder that each one's views go to."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import pandas as pd

from trainkit.data.advice import Outcome, with_advice
from trainkit.data.columns import NAME_COLUMNS, Reading, Table, Undecided, folder_table, paste, words_of
from trainkit.data.files import listing_of, walk
from trainkit.data.roles import chosen_rows
from trainkit.errors import UserError, blame, say
from trainkit.run.outputs import OWNERS
from trainkit.store.files import digest, read_json
from trainkit.tasks.triplane.solids import UP_AXES

PART_WORDS = {"collision", "collisions", "collider", "coll", "hull", "hulls", "convex", "vhacd", "coacd"}
OTHER_FORMATS = (".off", ".fbx", ".dae", ".usd", ".usdz", ".3ds", ".blend", ".step", ".stp", ".3mf")
REMOVED = ".removed"  # holds the views of meshes that have gone, where training does not look


def find_meshes(path: Path, where: list[str]) -> dict[Path, Path]:
    """Each mesh to render, with the path of its views' folder below the output."""
    with blame(f"--data {path}", OSError):
        everything = sorted(walk(path)) if path.is_dir() else [path]
    files = [file for file in everything if file.suffix.lower() in UP_AXES and file.exists()]
    if not files:
        raise UserError(f"--data {path} holds no mesh: give a folder of {', '.join(UP_AXES)} files")
    if others := [file for file in everything if file.suffix.lower() in OTHER_FORMATS]:
        say(f"ignored: {len(others):,} meshes in formats that are not read, such as {others[0]}")
    root = path if path.is_dir() else path.parent
    table = folder_table(listing_of(root, files), Reading(), has_tables=True)

    def choose(reading: Reading) -> list[Path]:
        chosen, accepted = chosen_rows(table, reading)
        kept = [files[row] for row in chosen.frame.index]
        _check_parts(chosen, [file.relative_to(root) for file in kept], accepted)
        return kept

    def attempt(reading: Reading) -> Outcome:
        kept = choose(reading)
        return Outcome(f"{len(kept):,} meshes, such as {kept[0].relative_to(root)}", tuple(kept))

    try:
        kept = choose(Reading(where=where))
    except Undecided as stop:
        raise with_advice(stop, Reading(where=where), attempt) from None
    return dict(zip(kept, _folder_names([file.relative_to(root) for file in kept]), strict=True))


def _check_parts(table: Table, names: list[Path], accepted: set[str]) -> None:
    """Stop at files that look like other meshes' parts or versions, as those for collisions are."""
    stems = {name.with_suffix(""): name for name in reversed(names)}

    def extends_another(name: Path) -> bool:
        """As chair_low.obj and chair.stl do chair.obj, and chair_2.obj does not."""
        starts = [name.stem[: mark.start()] for mark in re.finditer(r"(?<=.)[-_. ][^\W\d_]", name.stem)]
        return any(stems.get(name.parent / start, name) != name for start in (name.stem, *starts))

    is_part = pd.Series([not PART_WORDS.isdisjoint(words_of(str(name))) for name in names], table.frame.index)
    if not 0 < is_part.sum() < len(names):
        is_part = pd.Series(list(map(extends_another, names)), table.frame.index)
        if is_part.mean() < 0.25:
            return

    frame = replace(table, frame=table.frame.drop(columns=NAME_COLUMNS, errors="ignore")).shown()
    is_part = is_part[frame.index]
    columns = [name for name in frame if set(frame[name][is_part]) != set(frame[name][~is_part])]
    if accepted & set(columns):
        return
    choices = []
    for name in columns:
        if of_parts := sorted(set(frame[name][is_part]) - set(frame[name][~is_part])):
            choices.append(paste("--where", *(f"{name}!={value}" for value in of_parts[:8])))
        if len(of_wholes := set(frame[name][~is_part])) == 1:
            choices.append(paste("--where", f"{name}={of_wholes.pop()}"))
    if columns:
        example = table.items[is_part.idxmax()]
        problem = f"{is_part.sum():,} meshes look like parts or versions of the others, such as {example}"
        raise table.undecided(problem, *choices, paste("--where", f"{columns[0]}=*"))


def _folder_names(names: list[Path]) -> list[Path]:
    """No two are the same, also on a disk that ignores case."""
    plain = [name.with_name(name.name.replace(".", "_")) for name in names]
    uses = Counter(str(path).lower() for path in (*plain, *{parent for name in names for parent in name.parents}))
    return [
        path if uses[str(path).lower()] == 1 else path.with_name(f"{path.name}-{digest(str(name))[:8]}")
        for name, path in zip(names, plain, strict=True)
    ]


def begin_rendering(output: Path, folders: Collection[Path]) -> None:
    """Mark the output as unfinished, and move aside the views of any mesh that is no longer among `folders`."""
    (output / "results.json").unlink(missing_ok=True)
    wanted = set(folders)
    found = [file.parent.relative_to(output) for file in walk(output) if file.name == "transforms.json"]
    stale = [name for name in found if name not in wanted and "source" in read_json(output / name / "transforms.json")]
    for name in stale:
        shutil.rmtree(output / REMOVED / name, ignore_errors=True)
        os.renames(output / name, output / REMOVED / name)
    if stale:
        say(f"note: the views of {len(stale):,} meshes that have gone or moved are now in {output / REMOVED}")


def check_rendered(folder: Path) -> None:
    """Stop if `folder` is an output of render_meshes.py that has not finished."""
    owners = read_json(folder / OWNERS) if (folder / OWNERS).exists() else {}
    if owners.get("results.json", [""])[0] == "render_meshes" and not (folder / "results.json").exists():
        raise UserError(f"render_meshes.py has not finished {folder}: run its command again")
