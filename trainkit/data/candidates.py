"""Which columns could be the label, or the group, when no flag names one."""

import re

import pandas as pd

from trainkit.data import columns as c
from trainkit.data.columns import NONE, ROW, Reading, Table, called, paste, values_of, words_of
from trainkit.data.labels import FILE_WORDS, FINDINGS, ID_WORDS, MEASURES, as_absent, is_number, odd_findings

PEOPLE = "patient|subject|participant|person|speaker|case"
GROUP = f"({PEOPLE}|lesion|specimen|slide|study|series|session|video|clip|seq|sequence|group)"
PART_WORDS = {"part", "batch", "shard", "chunk", "fold", "folder", "vol", *c.IMAGE_WORDS}


def is_group(table: Table, name: str) -> bool:
    """Such as patient_id, or folders such as patient007, and not such as age_group."""
    if name in table.folders:
        return all(re.fullmatch(rf"(?i){GROUP}[-_ ]*\d+", value) for value in values_of(table.frame[name]) or [""])
    return bool(re.fullmatch(rf"(?i)(\w+\.)?{GROUP}([-_ ]?({'|'.join(ID_WORDS)}))*", name))


def decides(one: pd.Series, other: pd.Series) -> bool:
    """Whether each value of `one` goes with a single value of `other`, where both have one."""
    pairs = pd.DataFrame({"one": one, "other": other})[(one != "") & (other != "")].dropna()
    return pairs.drop_duplicates().one.is_unique


def _says_the_same(folder: pd.Series, column: pd.Series) -> bool:
    """A column that gives an image another folder's name disagrees, unless those are numbers."""
    names = [name for name in values_of(folder) if not name.isdigit()]
    swapped = (column.isin(names) & (column.astype(object) != folder.astype(object)) & (folder != "")).any()
    is_shorter = ((folder == "") & column.notna()).mean() > 0.05  # than the paths that the column labels
    return not (swapped or is_shorter) and decides(folder, column) and decides(column, folder)


def only_label(table: Table, reading: Reading) -> list[str]:
    """The label's columns, which are none if nothing could be a label. `table` has the training rows."""
    frame = table.frame
    values = {name: values_of(frame[name]) for name in frame if name not in (ROW, "split")}
    folders = table.folders
    if len(folders) > 1 and all(re.fullmatch(r"character\d+", name) for name in values[folders[1]] or [""]):
        return folders[:2]  # Omniglot's alphabet/character

    # The levels of folders. Those such as part1 or patient7 yield to any other candidate.
    levels = [name for depth, name in enumerate(folders) if len(values[name]) > 1 and _forks(frame, folders, depth)]
    strong = [name for name in levels if not all(map(_is_a_part, values[name])) and not is_group(table, name)]

    # The columns of tables
    familiar = c.LABEL_NAMES + c.LABEL_NAMES_OF_TOOLS
    filled = [name for name in table.origins if values[name]]
    named = called(filled, familiar)
    blank = called([name for name in table.origins if (frame[name] == "").any()], familiar)
    if blank and not named and not table.literal:
        raise table.undecided(
            f"the column {blank} of {table.origins[blank]} has no values. If it holds formulas, save it from a "
            "spreadsheet, which computes them",
            *_choices(table, [[name] for name in levels], reading),
        )
    if table.literal:
        return [named] if named else []
    columns = [[named]] if named else _table_candidates(table, filled, values, has_folders=bool(strong))
    is_metadata = named and re.search(r"^metadata\.|\.parquet$", table.origins[named], re.IGNORECASE)
    if columns and (reading.label_table or is_metadata):
        strong = []
    for column in [each for each in columns if len(each) == 1]:
        same = [name for name in strong if _says_the_same(frame[name], frame[column[0]])]
        if same and named:
            return same[:1]
        if same:
            columns.remove(column)

    candidates = [*columns, *([name] for name in strong)]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        in_names = _candidates_in_names(table)
        if len(levels) < 2 and not in_names:
            return levels or [name for name in folders if values[name]][:1]
        candidates = [[name] for name in (*in_names, *levels)]

    choices = _choices(table, candidates, reading)
    if len(levels) > 1:
        choices.append(f"--class-depth {len(folders)}")
    raise table.undecided("which column is the label? To use a part of the images, add --where COLUMN=VALUE", *choices)


def _is_a_part(folder: str) -> bool:
    return bool(PART_WORDS & words_of(folder) and re.search(r"\d", folder))


def _candidates_in_names(table: Table) -> list[str]:
    """The prefix or the suffix, if nearly every file has one."""
    shown = table.shown()
    names = [name for name in c.NAME_COLUMNS[:2] if name in shown and name not in table.frame]
    return [name for name in names if _repeats(shown[name]) and (shown[name] != "").mean() > 0.9]


def _forks(frame: pd.DataFrame, folders: list[str], depth: int) -> bool:
    """Whether this level tells images apart that the levels above do not."""
    paths = frame[folders[: depth + 1]].drop_duplicates()
    return not depth or paths[paths[folders[depth]] != ""].duplicated(folders[:depth]).any()


def _repeats(column: pd.Series) -> bool:
    return 1 < len(values_of(column)) <= max(2, 0.8 * (column.notna() & (column != "")).sum())


def _table_candidates(
    table: Table, names: list[str], values: dict[str, list[str]], has_folders: bool
) -> list[list[str]]:
    """Columns of findings are one candidate, and so are columns that say the same."""
    frame = table.frame
    names = [name for name in names if name in table.declared] or names
    names = [name for name in names if not FILE_WORDS & words_of(name) and not is_group(table, name)]
    numbered = [name for name in names if re.fullmatch(r"column\d+", name)]
    findings = [name for name in names if {each.lower() for each in values[name]} <= {*FINDINGS, "-1"}]
    findings = [name for name in findings if name not in numbered]
    if len(findings) < 2:
        findings = []
    numbers = [name for name in names if all(map(is_number, values[name]))]
    if any(name not in numbers and _repeats(frame[name]) for name in numbered):  # a box's numbers may follow the label
        names = [name for name in names if name not in numbered or name not in numbers]

    found: list[str] = []
    for name in [name for name in names if name not in findings and len(values[name]) > 1]:
        is_measure = name in numbers and name not in numbered and not ID_WORDS & words_of(name)
        is_measure &= bool(MEASURES & words_of(name)) or not _repeats(frame[name])
        is_new = not any(decides(frame[name], frame[each]) and decides(frame[each], frame[name]) for each in found)
        could_be_label = not has_folders if is_measure else _repeats(frame[name])
        if is_new and could_be_label:
            found.append(name)
    return list(filter(None, [findings, *([name] for name in found)]))


def _choices(table: Table, candidates: list[list[str]], reading: Reading) -> list[str]:
    """Flags for the candidates, the likeliest first, and for any other column whose values repeat."""
    frame = table.shown()
    offered = {name for names in candidates for name in names}
    others = [[name] for name in table.origins if name not in offered and _repeats(frame[name])]

    def rank(names: list[str]) -> tuple[bool, bool, bool, int]:
        """Tables' columns in their order, and then the paths', the finest first."""
        words = words_of(names[0])
        coarseness = 0 if names[0] in table.origins else len(frame) - frame[names[0]].nunique()
        return words.isdisjoint(c.LABEL_NAMES), names in others, bool(MEASURES & words), coarseness

    choices = []
    for names in sorted([*candidates, *others], key=rank):
        if names[0] in table.folders[1:] and (frame[names[0]] == "").mean() > 0.05:
            continue  # a level that many paths lack
        choice = paste("--label-column", ",".join(names))
        if len(names) > 1 and (odd := odd_findings(table.frame[names], reading)):
            choice += f" {as_absent(odd, reading)}"
        choices.append(choice)
    return choices


def only_group(table: Table, label: list[str]) -> str | None:
    """Of groups within groups, such as a patient's lesions, the outer ones."""
    names = [name for name in table.origins if name not in label and is_group(table, name)]
    names += [name for name in table.folders if name not in label and is_group(table, name)][:1]
    columns = {name: c.renamed(table.frame[name], c.usual_spellings(table.frame[name])) for name in names}
    counts = {name: len(values_of(column)) for name, column in columns.items()}
    fewest = 1 if table.literal else 3
    found = sorted((name for name in names if fewest <= counts[name] < columns[name].count()), key=counts.__getitem__)
    if not all(decides(columns[name], columns[found[0]]) for name in found[1:]):
        problem = "which column names the groups that must stay on one side of the split?"
        raise table.undecided(problem, *(paste("--group-column", name) for name in (*found, NONE)))
    return next(iter(found), None)
