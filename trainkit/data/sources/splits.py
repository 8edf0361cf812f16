"""Tell splits by the words in their names, and split folders from class folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from trainkit.data.sources.listing import NONE, Reading, some
from trainkit.data.sources.scan import Parts, Stretch, Tree
from trainkit.errors import UserError

TRAINING = ("train", "training")
# In order of preference.
EVALUATION = ("val", "validation", "valid", "validate", "dev", "eval", "evaluation", "test", "testing", "holdout")


def words_of(name: str) -> list[str]:
    """seg_train, SegTrain, train2017 and trainset all have the word train."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name) + re.findall(r"[A-Za-z]+", name)
    return [re.sub(r"(?<=...)(set|data|images)$", "", word.lower()) for word in words]


def split_word(name: str) -> str | None:
    """The word by which `name` is a split. One such as train_test_split, with words of both kinds, has none."""
    found = [word for word in words_of(name) if word in TRAINING + EVALUATION]
    if not found or len({word in TRAINING for word in found}) > 1:
        return None
    return found[0]


def is_training(name: str) -> bool:
    return split_word(name) in TRAINING


def evaluation_names(names: Iterable[str]) -> list[str]:
    """Those that name evaluation data, the preferred first."""
    found = [name for name in names if split_word(name) in EVALUATION]
    return sorted(found, key=lambda name: (EVALUATION.index(split_word(name) or ""), len(name)))


def training_name(names: Iterable[str], place: object) -> str | None:
    """Beside train, a train_masks or train_extra is not the training split."""
    found = list(filter(is_training, names))
    plain = [name for name in found if name.lower() in TRAINING]
    if len(plain or found) > 1:
        raise UserError(f"{place} has several training splits ({some(found)}): choose one with --train-split")
    return next(iter(plain or found), None)


class Split(NamedTuple):
    """Stretches of images, each with the folders that are left of its path once the split's are taken out."""

    name: str  # its path below the data's folder
    members: list[tuple[Parts, Stretch]]


def below(images: Iterable[Stretch], parts: Parts) -> Split:
    depth = len(parts)
    members = [(stretch.parts[depth:], stretch) for stretch in images if stretch.parts[:depth] == parts]
    return Split("/".join(parts), members)


def find_splits(tree: Tree, reading: Reading, has_table: bool) -> tuple[Split, list[Split]]:
    """The training split and those for evaluation, the preferred first. Without any, all the images are the first."""
    children = _children(tree.images)
    if reading.train_split:
        place = _locate(tree, children, reading.train_split, "--train-split")
        train = below(tree.images, place)
        beside = evaluation_names(children[place[:-1]]) if place else []
        evaluations = [below(tree.images, (*place[:-1], name)) for name in beside if name != place[-1]]
    else:
        train, evaluations = _by_names(tree, children, reading, has_table)

    if reading.eval_split == NONE:
        return train, []
    if reading.eval_split:
        chosen = below(tree.images, _locate(tree, children, reading.eval_split, "--eval-split"))
        taken = {stretch.parts for _, stretch in chosen.members}
        train = Split(train.name, [member for member in train.members if member[1].parts not in taken])
        if not train.members:
            raise UserError(f"--eval-split {reading.eval_split} leaves nothing to train on: give another")
        return train, [chosen]
    return train, evaluations


def _children(images: Iterable[Stretch]) -> dict[Parts, list[str]]:
    """Each folder's subfolders that have images somewhere below them."""
    children: dict[Parts, dict[str, None]] = defaultdict(dict)
    for parts, _ in images:
        for depth, name in enumerate(parts):
            children[parts[:depth]][name] = None
    return defaultdict(list, {parts: list(names) for parts, names in children.items()})


def _matches(tree: Tree, children: dict[Parts, list[str]], wanted: str) -> list[Parts]:
    """A folder by its path, or else the shallowest ones that have this name or this word."""
    folders = [(), *((*parts, name) for parts, names in list(children.items()) for name in names)]
    for path in (tree.root / wanted, Path(wanted).expanduser()):
        parts = Path(os.path.relpath(path, tree.root)).parts
        if parts in folders:
            return [parts]
    found = [parts for parts in folders[1:] if parts[-1].lower() == wanted.lower()]
    found = found or [parts for parts in folders[1:] if wanted.lower() in words_of(parts[-1])]
    shallowest = min(map(len, found), default=0)
    return [parts for parts in found if len(parts) == shallowest]


def names_a_folder(tree: Tree, wanted: str) -> bool:
    return bool(_matches(tree, _children(tree.images), wanted))


def _locate(tree: Tree, children: dict[Parts, list[str]], wanted: str, flag: str) -> Parts:
    found = _matches(tree, children, wanted)
    if len(found) > 1:
        raise UserError(f"{flag} {wanted} could be {some(['/'.join(parts) for parts in found])}: give its path")
    if not found:
        raise UserError(f"{flag} {wanted} is no folder of images in {tree.root}, which has: {some(children[()])}")
    return found[0]


def _by_names(
    tree: Tree, children: dict[Parts, list[str]], reading: Reading, has_table: bool
) -> tuple[Split, list[Split]]:
    """The shallowest folders that hold splits decide. Class folders may lie above them, as in cats/train."""
    with_images = {stretch.parts for stretch in tree.images}
    for depth in range(max(map(len, with_images))):
        level = list(dict.fromkeys(stretch.parts[:depth] for stretch in tree.images if len(stretch.parts) >= depth))
        if len(level) == 1 and all(len(children[level[0][:above]]) == 1 for above in range(depth)):  # a wrapper
            homes = [home for home in level if _holds_splits(tree, home, children, with_images, reading, has_table)]
        else:
            # Among many folders, a name alone is weak evidence: ask for both kinds of split, or for one in each.
            homes = [home for home in level if any(map(is_training, children[home]))]
            if homes != level or len(level) == 1:
                homes = [home for home in homes if evaluation_names(children[home])]
            homes = [home for home in homes if _holds_splits(tree, home, children, with_images, reading, has_table)]
        if homes:
            return _splits_in(tree, homes, children)

    nested = [parts for parts in with_images if any(part.lower() in EVALUATION for part in parts[1:])]
    if nested:
        reading.warn(
            f"{tree.root.joinpath(*min(nested))} is trained on, as no training split lies beside it: if it is "
            "evaluation data, give it as --eval-split; if not, give --train-split ."
        )
    return below(tree.images, ()), []


def _holds_splits(
    tree: Tree,
    home: Parts,
    children: dict[Parts, list[str]],
    with_images: set[Parts],
    reading: Reading,
    has_table: bool,
) -> bool:
    folder = tree.root.joinpath(*home)
    names = children[home]
    trains = list(filter(is_training, names))
    evaluations = evaluation_names(names)
    others = [name for name in names if not split_word(name)]
    if not trains:
        _check_without_training(folder, home, children, home in with_images, reading)
        return False

    flat = all((*home, name) in with_images for name in trains)  # they hold images, as a class does
    if not others and flat and evaluations and not has_table and _are_unrelated(trains[0], evaluations[0]):
        reading.warn(
            f"{trains[0]} and {evaluations[0]} are read as classes: for splits, give --train-split {trains[0]}"
        )
        return False
    if not others:
        return bool(evaluations) or len(trains) == 1 or not flat
    if flat and not (has_table and evaluations):
        reading.note(f"{folder / trains[0]} is a class like {others[0]}; --train-split {trains[0]} makes it a split")
        return False
    if evaluations:
        return True
    doubt = f"{folder / trains[0]} could be a split or a class beside {others[0]}"
    fix = f"give --train-split {trains[0]} for a split, or --train-split . for a class"
    if trains[0].lower() in TRAINING:
        raise UserError(f"{doubt}: {fix}")
    reading.warn(f"{doubt}, and is read as a class: {fix}")
    return False


def _are_unrelated(one: str, other: str) -> bool:
    """As bullet_train and test_tube are, and seg_train and seg_test are not."""
    usual = {*TRAINING, *EVALUATION, "images", "img", "imgs", "data", "set"}
    ours, theirs = set(words_of(one)) - usual, set(words_of(other)) - usual
    return bool(ours and theirs and not ours & theirs)


def _check_without_training(
    folder: Path, home: Parts, children: dict[Parts, list[str]], has_loose_images: bool, reading: Reading
) -> None:
    """A folder named for evaluation, with none for training beside it, is a class unless it looks like a split."""
    evaluations = evaluation_names(children[home])
    if not evaluations:
        return
    name = evaluations[0]
    others = [other for other in children[home] if other not in evaluations]
    inside = set(children[(*home, name)])
    if not others and not has_loose_images:
        if len(evaluations) == 1 and (reading.purpose == "scoring" or name.lower() not in EVALUATION):
            return  # a wrapper, such as my_test_data
        raise UserError(f"{folder} has no train folder: add one, or give --data {folder / name}")
    if reading.eval_split and reading.eval_split != NONE:
        return
    twins = [other for other in others if len(inside & set(children[(*home, other)])) > 1]
    if twins or inside & set(others) or not others:
        train = "/".join((*home, *twins[:1])) or "."
        raise UserError(
            f"{folder / name} looks like a split, with no train folder beside it: "
            f"give --train-split {train} --eval-split {name}"
        )
    say = reading.note if len(others) > 1 else reading.warn
    say(f"{folder / name} is a class like {others[0]}; --eval-split {name} makes it a split")


def _splits_in(tree: Tree, homes: Sequence[Parts], children: dict[Parts, list[str]]) -> tuple[Split, list[Split]]:
    if len(homes) == 1:
        home = homes[0]
        train = training_name(children[home], tree.root.joinpath(*home)) or ""
        evaluations = evaluation_names(children[home])
        return below(tree.images, (*home, train)), [below(tree.images, (*home, name)) for name in evaluations]

    depth = len(homes[0])
    places = set(homes)
    inside = [stretch for stretch in tree.images if stretch.parts[:depth] in places and stretch.parts[depth:]]
    if any(split_word(stretch.parts[depth]) and stretch.parts[depth + 1 :] for stretch in inside):
        names = ["/".join(home) for home in homes]
        raise UserError(
            f"{tree.root} holds several datasets ({some(names)}): give one, as --data {tree.root / names[0]}"
        )
    by_word: dict[str, Split] = {}
    for stretch in inside:
        if word := split_word(stretch.parts[depth]):
            word = "train" if word in TRAINING else word
            by_word.setdefault(word, Split(f"*/{stretch.parts[depth]}", [])).members.append(
                (stretch.parts[:depth], stretch)
            )
    return by_word["train"], [by_word[word] for word in evaluation_names(by_word)]
