"""List `--data`: as it is today, or as the run that is resumed or scored began with it."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trainkit.data.bad_images import ALWAYS_ALLOWED
from trainkit.data.leaks import find_groups
from trainkit.data.roster import Roster, checksums_of, files_of, grouped_identity, read_roster, roster_of, trained_on
from trainkit.data.sources import find_source
from trainkit.data.sources.label_kinds import has_several
from trainkit.data.sources.listing import READING_FLAGS, Listing, Reading, Source
from trainkit.data.sources.scan import Files, sample_of
from trainkit.errors import UserError, say
from trainkit.launch.options import DataOptions
from trainkit.store.files import digest


@dataclass(frozen=True)
class DataRequest:
    """All that loading a dataset depends on. The fields are those of DataOptions."""

    data: str
    dataset_dir: str | None = None
    reading: Reading = field(default_factory=Reading)
    white_level: int | None = None
    max_device_gib: float = DataOptions.max_device_gib
    max_bad_share: float = DataOptions.max_bad_share
    asked_for_workers: bool = False
    # The data of a run that is resumed, or of a model that is scored.
    manifest: Path | None = None  # the folder that may hold it
    identity: str = ""  # which serves where there is none
    resumes: bool = False


@dataclass(frozen=True)
class Found:
    """What the main process makes of `--data`, and tells the others."""

    source: Source | None  # None if it is too large to send, as a table is, so that each process opens it itself
    reading: Reading
    held: np.ndarray  # of the training split's items, those to hold out
    content: str  # the fingerprint
    trained: np.ndarray | None = None  # see ImageData
    manifest: Roster | None = None  # on the main process
    groups: np.ndarray | None = None  # these two are the manifest's
    leaked: np.ndarray | None = None
    outline: Source | None = None  # a source that is too large to send, without its images


@dataclass(frozen=True)
class Match:
    """A run's data, found again."""

    source: Source  # as the run began with it
    roster: Roster  # with the checksums of today's bytes
    changed: list[int]  # positions whose size or bytes differ
    changed_share: float  # estimated from the sample
    has_more: bool = False  # whether there are new files too
    exact: bool = False  # whether nothing has come, gone or changed
    format_1: bool = False  # whether it takes that release's reading

    def is_mostly_same(self, share: float) -> bool:
        few = len(self.changed) <= ALWAYS_ALLOWED and self.changed_share < 0.5
        return few or self.changed_share <= share


def found_in(source: Source, reading: Reading, roster: Roster) -> Found:
    held = ~roster.trained[: roster.first_split]
    source = replace(source, identity=roster.identity)
    return Found(source, reading, held, roster.fingerprint, None, roster, roster.groups, roster.leaked)


def has_identity(stored: str, identity: str) -> bool:
    """A script may have added to the identity that it stored. Yet cifar100 is not cifar10 with an addition."""
    addition = ".*" if re.fullmatch("[0-9a-f]{16}", identity) else r"(\D.*|[0-9a-f]{16})?"
    return bool(re.fullmatch(re.escape(identity) + addition, stored, re.DOTALL))


def try_source(request: DataRequest) -> Source | UserError:
    """A folder that no longer reads as a dataset, as when a class is emptied, may still hold a run's images."""
    try:
        return find_source(request.data, request.dataset_dir, request.reading)
    except UserError as error:
        return error


def find_images(request: DataRequest) -> Found:
    today = try_source(request)
    kept = read_roster(request.manifest) if request.manifest else None
    match = recognise(request, kept, today)
    if match and request.resumes:
        _check_changes(match, request.max_bad_share)
    elif match and not _scores_as_trained(request, match, today):
        match = None

    if match:
        found = found_in(
            replace(match.source, doubts=()), replace(request.reading, format_1=match.format_1), match.roster
        )
        return found if request.resumes else replace(found, trained=_trained_in(match, kept or match.roster))
    if isinstance(today, UserError):
        raise today
    trained = trained_on(kept, today.listings[-1].items) if kept and not request.resumes else None
    return replace(found_in(today, request.reading, roster_of(today, groups=find_groups(today))), trained=trained)


def _check_changes(match: Match, share: float) -> None:
    if not match.changed:
        return
    index = match.changed[0]
    first = match.roster.first_split
    item = match.source.train.items[index] if index < first else match.source.listings[-1].items[index - first]
    example = f"number {index}" if isinstance(item, np.ndarray) else getattr(item, "name", item)
    if not match.is_mostly_same(share):
        raise UserError(
            f"about {match.changed_share:.0%} of the images have changed since this run began, such as "
            f"{example}: restore them, use a new --output-dir, or go on with them under --max-bad-share 1"
        )
    say(f"warning: {len(match.changed):,} images have changed since this run began, such as {example}")


def _scores_as_trained(request: DataRequest, match: Match, today: Source | UserError) -> bool:
    """An evaluation split is scored as it is today. Without one, only the manifest says what was held out."""
    if match.format_1:
        return not any(getattr(request.reading, name) for name in READING_FLAGS)
    has_new_split = isinstance(today, Source) and today.val and today.identity != match.roster.identity
    return match.exact or (not has_new_split and match.is_mostly_same(request.max_bad_share))


def _trained_in(match: Match, kept: Roster) -> np.ndarray:
    """Of the last split's items: those that the run trained on, and those that have become copies of them."""
    items = match.source.listings[-1].items
    offset = len(kept.trained) - len(items)
    changed = [index - offset for index in match.changed if index >= offset]
    return kept.trained[offset:] | trained_on(kept, items, changed)  # type: ignore[operator]


def recognise(request: DataRequest, kept: Roster | None, today: Source | UserError) -> Match | None:
    """The earlier data, if `--data` is that."""
    source = today if isinstance(today, Source) else None
    if kept and (match := find_again(kept, source, Path(request.data).expanduser())):
        return match
    if not request.identity:
        return None
    if source and has_identity(request.identity, source.identity) and not has_several(source.classes):
        return Match(source, roster_of(source), [], 0.0, exact=True)

    old = try_source(replace(request, reading=Reading(format_1=True)))
    if isinstance(old, UserError) or not has_identity(request.identity, old.identity):
        return None
    warning = (
        "warning: this run began when --data was read in another way, and keeps that reading, so its classes or "
        "its score may be wrong. A new --output-dir gets the reading that `python -m trainkit.data` shows"
    )
    return Match(replace(old, remarks=(*old.remarks, warning)), roster_of(old), [], 0.0, exact=True, format_1=True)


def find_again(kept: Roster, source: Source | None, root: Path) -> Match | None:
    """The run's images in `source`, or below `root` if that no longer reads as a dataset. None for other data."""
    today = roster_of(source, kept.piece, kept.groups if _is_as_long(source, kept) else None) if source else None
    if source and today and today.fingerprint == kept.fingerprint:
        return Match(replace(source, identity=kept.identity), kept, [], 0.0, exact=True)

    files = files_of(source) if source else None
    same_names = bool(source and kept.identity in (source.identity, grouped_identity(source)))
    if source and today and same_names:
        source = with_labels(source, kept.classes, kept.labels)
        sizes = today.sizes
        checksums = today.checksums
    elif len(kept.names) and (files or not source):
        listed = Files(files.root if files else root, kept.names.tobytes(), kept.sizes)
        present = [os.path.exists(listed[index]) for index in sample_of(len(listed))]
        if 2 * sum(present) < len(present):
            return None
        source, sizes = _as_listed(kept, listed, source, files)
        checksums = checksums_of([listing.items for listing in source.listings], kept.piece)
    else:
        return None

    compared = (checksums != 0) & (kept.checksums != 0)
    other_bytes = compared & (checksums != kept.checksums)
    other_size = (kept.sizes != 0) & (sizes != kept.sizes)
    share = max(other_bytes.sum() / max(1, compared.sum()), other_size.mean())
    changed = np.flatnonzero(other_bytes | other_size).tolist()
    roster = replace(kept, sizes=sizes, checksums=np.where(checksums != 0, checksums, kept.checksums))
    has_more = bool(files and len(files) > len(sizes))
    return Match(source, roster, changed, float(share), has_more, exact=same_names and not changed)


def _is_as_long(source: Source, kept: Roster) -> bool:
    return sum(len(listing.items) for listing in source.listings) == len(kept.labels)


def with_labels(source: Source, classes: tuple[str, ...], labels: np.ndarray) -> Source:
    """A run keeps those that it began with, however they would be read today."""
    parts = np.split(labels, [len(source.train.items)])
    train, *val = (replace(listing, labels=part) for listing, part in zip(source.listings, parts, strict=False))
    return replace(source, train=train, val=next(iter(val), None), classes=classes)


def _as_listed(kept: Roster, listed: Files, source: Source | None, files: Files | None) -> tuple[Source, np.ndarray]:
    """The run's own list of files as a source, and their sizes today where those are known."""
    remarks = []
    sizes = kept.sizes.copy()
    if source and files:
        today = {name: index for index, name in enumerate(files.relative())}
        places = np.array([today.get(name, -1) for name in listed.relative()])
        there = places >= 0
        sizes[there] = files.sizes[places[there]]
        if new := len(files) - int(there.sum()):
            remarks.append(f"note: {new:,} images are new since the run began, and are left out")
        labels = np.concatenate([listing.labels for listing in source.listings])[places[there]]
        if (np.array(source.classes or [""])[labels] != np.array(kept.classes or [""])[kept.labels[there]]).any():
            remarks.append(
                "warning: the labels have changed, and the run keeps its own: for the new, use a new --output-dir"
            )

    cut = listed.ends[kept.first_split - 1] + 1
    origin = f"the run's own list of files in {listed.root}"
    train = Listing(Files(listed.root, listed.packed[:cut]), kept.labels[: kept.first_split], origin)
    val = Listing(Files(listed.root, listed.packed[cut:]), kept.labels[kept.first_split :], origin)
    revision = digest(kept.identity, source.revision if source else os.urandom(8).hex())
    restored = Source(
        train, val if len(val.items) else None, kept.classes, kept.identity, revision, kept.unseen_classes
    )
    return replace(restored, remarks=tuple(remarks)), sizes
