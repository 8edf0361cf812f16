"""Give the images of a folder's splits their labels: from their class folders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from trainkit.data.sources.listing import NONE, Reading, normal
from trainkit.data.sources.scan import Stretch, count
from trainkit.data.sources.splits import Split, split_word

FOLDERS = "their folders"  # as `labels_from`


@dataclass
class Labelled:
    """A split's images in stretches of one class each. The class is None where there are no labels."""

    name: str
    groups: list[tuple[str | None, Stretch]]
    labels_from: str = ""  # in words
    class_level: int = 0  # wrapper folders between the split and its class folders
    group_of: dict[str, str] = field(default_factory=dict)  # by an image's path: its value of --group-column
    column: str | None = None  # of the table that gave the labels

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(label for label, _ in self.groups if label is not None))

    @property
    def stretches(self) -> list[Stretch]:
        return [stretch for _, stretch in self.groups]


def unlabelled(split: Split) -> Labelled:
    return Labelled(split.name, [(None, stretch) for _, stretch in split.members])


def by_folders(root: Path, split: Split, reading: Reading, train: Labelled | None = None) -> Labelled:
    """Class folders lie below any wrappers. An evaluation split's lie where they best match those of `train`."""
    levels = [{normal(rest[0]) for rest, _ in split.members if rest}]
    while len(levels[-1]) == 1:
        levels.append({normal(rest[len(levels)]) for rest, _ in split.members if len(rest) > len(levels)})
    level = len(levels) - 1
    known = {name.partition("/")[0] for name in train.classes} if train else set()
    if any(known & names for names in levels):
        level = max(range(len(levels)), key=lambda place: len(known & levels[place]))
    elif not levels[-1]:  # one folder, however wrapped: a class, unless its name is a split's
        level = next((place for place, names in enumerate(levels) if not any(map(split_word, names))), level)
        if len(known) > 1:
            return unlabelled(split)
    if not levels[level] or reading.label_column == NONE:
        return unlabelled(split)

    members = [(rest[level:], stretch) for rest, stretch in split.members if rest[level:]]
    loose = [stretch for rest, stretch in split.members if not rest[level:]]
    if loose:
        say = reading.warn if count(loose) > count(stretch for _, stretch in members) else reading.note
        example = root / loose[0].paths()[0]
        say(f"skipping {count(loose):,} images that are in no class folder, such as {example}")
    depth = reading.class_depth or _class_depth(members, reading if train is None else Reading())
    groups = [(normal("/".join(rest[:depth])), stretch) for rest, stretch in members]
    return Labelled(split.name, list(groups), FOLDERS, level)


def _class_depth(members: Sequence[tuple[tuple[str, ...], Stretch]], reading: Reading) -> int:
    if all(rest[1:] and re.fullmatch(r"character\d+", rest[1]) for rest, _ in members):
        return 2  # Omniglot's alphabet/character
    inner = sorted({rest[:2] for rest, _ in members if rest[1:]})
    if forks := [after for before, after in pairwise(inner) if before[0] == after[0]]:
        deepest = max(len(rest) for rest, _ in members)
        reading.warn(
            f"the classes are folders such as {forks[0][0]}, which holds further folders: "
            f"give --class-depth {deepest} if each folder of images is a class, or else --class-depth 1"
        )
    return 1
