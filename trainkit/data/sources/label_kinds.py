"""Labels must look like classes. Several labels for an image, measurements and masks are recognised here.

An image with several labels has the class that is their sorted list in JSON, such as ["green", "red"].
"""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainkit.data.images import BadImage, open_image
from trainkit.data.sources.listing import Reading, Source, some
from trainkit.data.sources.scan import Files, is_image
from trainkit.data.sources.splits import words_of
from trainkit.errors import UserError

MOST_GRADES = 10  # different numbers that still count as classes
MEASURES = {"age", "count", "height", "length", "price", "rating", "score", "size", "value", "weight", "year"}
AS_CLASSES = "If they are classes, give --label-kind classes"


def as_class(labels: Iterable[object]) -> str:
    return json.dumps(sorted(set(map(str, labels))), ensure_ascii=False)


def labels_in(name: str) -> list[str]:
    """Those of a list, as JSON or Python writes it. Any other name is one label."""
    if name.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(name)
            value = value.get("choices") if isinstance(value, dict) else value  # Label Studio's
            if isinstance(value, list) and all(isinstance(each, int | str) for each in value):
                return list(map(str, value))
    return [name]


def has_several(classes: Sequence[str]) -> bool:
    return bool(classes) and all(labels_in(name) != [name] for name in classes)


def settle_labels(source: Source, reading: Reading) -> Source:
    """Give each combination of labels one name, and add a doubt for labels that are no classes."""
    if reading.label_kind == "several" or (source.label_column and not reading.label_kind):
        source = _with_lists(source, reading)
    if source.label_column and not reading.label_kind and not has_several(source.classes):
        _check_values(source.classes, source.label_column, reading)
    if not source.label_column and not reading.label_kind:
        _check_masks(source, reading)

    if source.val and reading.purpose != "few-shot":
        known = {label for name in source.classes if name not in source.unseen_classes for label in labels_in(name)}
        if unknown := [label for name in source.unseen_classes for label in labels_in(name) if label not in known]:
            raise UserError(
                f"the evaluation split has the label {unknown[0]!r}, which training does not: rename or remove it, "
                "or give --eval-split none"
            )
        return replace(source, unseen_classes=())
    return source


def _separator(names: Sequence[str], reading: Reading) -> str | None:
    """The mark between the labels in a cell. Golden retriever and Labrador retriever share a word, and are classes."""
    for mark in "|;, ":
        lists = [_split(name, mark) for name in names]
        joined = [each for each in lists if len(each) > 1]
        uses = Counter(label for each in lists for label in each)
        reordered = len({frozenset(each) for each in joined}) < len({tuple(each) for each in joined})
        of_classes = [each for each in joined if set(each) <= set(names)]
        few_words = len(set(map(len, lists))) > 1 and 1.5 * len(uses) <= len(names)
        is_no_prose = reading.label_kind == "several" or (mark in "|;" and max(uses.values()) > 1)
        if joined and (reordered or len(of_classes) > 1 or few_words or is_no_prose):
            return mark
        if of_classes:
            reading.warn(
                f"{mark.join(of_classes[0])!r} is read as one class, though its words are classes too: "
                "give --label-kind classes, or --label-kind several"
            )
    return None


def _split(name: str, mark: str | None) -> list[str]:
    if labels_in(name) != [name] or mark is None:
        return labels_in(name)
    return [label.strip() for label in name.split(mark) if label.strip()]


def _with_lists(source: Source, reading: Reading) -> Source:
    if not source.classes:
        return source
    plain = [name for name in source.classes if labels_in(name) == [name]]
    mark = _separator(plain, reading) if len(plain) == len(source.classes) else None
    lists = [sorted(set(_split(name, mark))) for name in source.classes]
    counts = np.bincount(np.concatenate([each.labels for each in source.listings]), minlength=len(lists))
    with_several = sum(count for count, each in zip(counts, lists, strict=True) if len(each) != 1)
    if with_several or reading.label_kind:
        names = list(map(as_class, lists))
    else:
        names = [each[0] if each else name for each, name in zip(lists, source.classes, strict=True)]
    if names == list(source.classes):
        return source
    if 0 < with_several <= max(2, 0.01 * counts.sum()) and not reading.label_kind:
        example = next(name for name, each in zip(names, lists, strict=True) if len(each) != 1)
        reading.doubts.append(
            f"only {with_several:,} images have several labels, such as {example}: correct them, or give "
            "--label-kind several"
        )
    seen = {name for name, old in zip(names, source.classes, strict=True) if old not in source.unseen_classes}
    unseen = sorted(set(names) - seen)
    index = {name: number for number, name in enumerate([*sorted(seen), *unseen])}
    numbers = np.array([index[name] for name in names])
    train, *val = (replace(listing, labels=numbers[listing.labels]) for listing in source.listings)
    return replace(source, train=train, val=next(iter(val), None), classes=tuple(index), unseen_classes=tuple(unseen))


def _check_values(names: Sequence[str], column: str, reading: Reading) -> None:
    described = f"the column {column} has {len(names):,} different values ({some(names, 3)}), which look like"
    if all(is_image(Path(name)) for name in names):
        reading.doubts.append(f"{described} masks: examples/segmentation.py trains on those. {AS_CLASSES}")
    if len(names) <= MOST_GRADES or not all(re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", name) for name in names):
        return
    doubt = f"{described} measurements: put them into a few ranges, or edit template.py's loss. {AS_CLASSES}"
    if not all(name.lstrip("+-").isdigit() for name in names) or MEASURES & set(words_of(column)):
        reading.doubts.append(doubt)
    elif max(map(int, names)) > 1.1 * len(names):  # class numbers leave no gaps
        reading.warn(doubt)


def _check_masks(source: Source, reading: Reading) -> None:
    """Two of a few class folders, whose files pair up by name and size, and of which one has flat regions."""
    files = source.train.items
    if not isinstance(files, Files) or not 2 <= len(source.classes) <= 6:
        return
    by_class = []
    for label in range(len(source.classes)):
        paths = [files[row] for row in np.flatnonzero(source.train.labels == label)[:1000].tolist()]
        by_class.append({os.path.basename(path).rpartition(".")[0]: path for path in paths})
    for photos, photos_name in zip(by_class, source.classes, strict=True):
        for masks, masks_name in zip(by_class, source.classes, strict=True):
            stems = list(photos)[:: len(photos) // 8 + 1][:8] if masks is not photos else []
            pairs = [(photos[stem], masks.get(_twin_of(stem, masks))) for stem in stems]
            if pairs and sum(_is_mask(*pair) for pair in pairs) > 0.7 * len(pairs):
                reading.doubts.append(
                    f"the folder {masks_name} looks like the masks of {photos_name}, and not like a class: "
                    f"examples/segmentation.py trains on those. {AS_CLASSES}"
                )


def _twin_of(stem: str, stems: Iterable[str]) -> str:
    """Such as 007 or 007_mask."""
    pattern = re.compile(rf"(\D+[-_.])?{re.escape(stem)}([-_.]\D+)?")
    return next(filter(pattern.fullmatch, stems), "")


def _is_mask(photo: str, mask: str | None) -> bool:
    def flat_share(pixels: np.ndarray) -> float:
        return (np.abs(np.diff(pixels.astype(np.int16), axis=1)) < 1).mean()

    with suppress(BadImage):
        if mask and (ours := np.asarray(open_image(mask))).shape == (theirs := np.asarray(open_image(photo))).shape:
            commonest = np.sort(np.bincount(ours.ravel()))[-8:].sum() / ours.size
            return ours.shape[1] > 1 and commonest > 0.9 and flat_share(ours) > 0.7 > flat_share(theirs)
    return False
