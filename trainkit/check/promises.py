"""Promises 1 to 3, each judged by comparing short runs of a script."""

import math
import re
import shutil
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from trainkit.check.differences import STAGES, first_difference, first_stage
from trainkit.check.jobs import Job
from trainkit.check.probe import NOTES, plant, read_notes
from trainkit.errors import counted
from trainkit.launch.environment import usable_cores
from trainkit.run.checkpoints import list_checkpoints
from trainkit.run.metrics import read_rows
from trainkit.store.files import checksum, read_json, write_json

STEPS = 6
BEFORE_THE_MODEL = (STAGES["batch"], STAGES["inputs"])
PATIENCE = 900  # seconds for one launch
SCORE_TOLERANCE = 1e-4  # relative, between two evaluations of the same weights
LOSS_TOLERANCE = 1e-3  # relative, between two trainings
# Bit-exact resume is promised on a CPU, and 16-bit rounding would hide a real difference.
FIXED_FLAGS = ("--cpu", "--mixed-precision", "no", "--report-to", "none")


class Verdict(NamedTuple):
    outcome: Literal["ok", "FAILED", "not checked"]
    reason: str


OWN_DIVISOR = (
    "A loss must be a mean with the same divisor in every micro-batch. With class weights or ignored labels, divide "
    "its sum by tk.mean_count, as under 'Class weights' in docs/change-the-loop.md"
)


class LaunchFailed(Exception):
    """The script itself ended badly. The message has its last line."""


@dataclass
class Trial:
    """A script and its flags, with a scratch folder for their runs."""

    script: Path
    flags: Sequence[object]
    scratch: Path
    warnings: list[str] = field(default_factory=list)  # that the script printed
    sharded: bool = False  # whether the launches of several processes use FSDP

    def launch(self, name: str, processes: int, *more: object, kill_at: int | None = None, held: bool = False) -> Path:
        folder = self.scratch / name
        length = ("--max-steps", STEPS, "--log-every", 2)
        argv = [self.script, *length, *self.flags, *more, *FIXED_FLAGS, "--output-dir", folder]
        threads = max(1, usable_cores() // 4)  # the same in every launch, as sums depend on it
        env = {"ACCELERATE_USE_FSDP": self.sharded and processes > 1}
        job = Job(argv, processes, partial(plant, threads, kill_at, held), env, cwd=Path.cwd())
        who = counted(processes, "process", "processes")
        try:
            job.finish(PATIENCE)
        except TimeoutError as error:
            raise LaunchFailed(f"on {who} it hangs") from error

        lines = job.output.splitlines()
        if not (more or held):  # or they may be about the checker's own changes
            self.warnings += [line for line in lines if line.startswith("warning: ") and line not in self.warnings]
        if kill_at and -signal.SIGKILL in job.codes:
            return folder
        if held and "is not finite" in job.output and (folder / NOTES).exists():
            return folder  # without its batch norm it has diverged, and the steps before that still count
        if any(job.codes):
            errors = [line for line in lines if line.startswith("error: ") or "Error: " in line]
            signals = [-code for code in job.codes if code and code < 0]
            crashes = [signal.strsignal(each) for each in signals if each != signal.SIGTERM]  # which Job.finish sends
            cause = (errors or crashes or lines or ["no message"])[-1]
            if own := re.search(r"^error: (?:.*\n(?!error: ))*.*", job.output.strip(), re.MULTILINE):
                cause = own[0]  # the first is the cause, and its further lines have the fix
            raise LaunchFailed(f"on {who} it ends with: {cause}")
        if not (folder / NOTES).exists():
            raise LaunchFailed("it never calls tk.start_run and tk.finish_run, so it has no run to check")
        return folder

    def unbroken(self, processes: int) -> Path:
        folder = self.scratch / f"unbroken-{processes}"
        return folder if (folder / "results.json").exists() else self.launch(folder.name, processes)

    def evaluated_again(self, processes: int, *more: object) -> Path:
        """The one-process run, resumed as if a signal had come during its last evaluation."""
        folder = self.scratch / f"evaluated-{processes}"
        if (folder / NOTES).exists():
            return folder
        checkpoints = list_checkpoints(self.unbroken(1))
        if not checkpoints:
            raise LaunchFailed("it saves no checkpoint: call tk.end_step(run) at the end of every step")
        shutil.copytree(self.unbroken(1), folder, ignore=shutil.ignore_patterns(NOTES, "results.json", "model"))
        path = list_checkpoints(folder)[0] / "progress.json"
        stored = read_json(path)
        stored["progress"]["step_closed"] = False
        write_json(path, stored)
        return self.launch(folder.name, processes, *more)


def exact_metrics(trial: Trial) -> Verdict:
    """The same checkpoint is scored twice, so that training plays no part."""
    one = trial.evaluated_again(1)
    options = read_json(one / "run.json")["options"]
    other_batch: list[object] = []
    if "val_batch_size" in options:
        other_batch = ["--val-batch-size", options["val_batch_size"] // 3 + 1]
    elif options["batch_size"] % (4 * options["grad_accum"]) == 0:
        other_batch = ["--grad-accum", 2 * options["grad_accum"]]
    two = trial.evaluated_again(2, *other_batch)

    if not read_json(list_checkpoints(one)[0] / "progress.json")["progress"]["scores"]:
        return Verdict("not checked", "the script gives no scores to tk.log_evaluation")
    if difference := _difference(_results(one), _results(two), SCORE_TOLERANCE):
        return Verdict("FAILED", f"the same weights score differently on 1 and 2 processes ({difference})")
    return Verdict("ok", "the same weights score the same on 1 and 2 processes")


def same_training(trial: Trial, processes: int = 2, *more: object) -> Verdict:
    """Compares the processes with one that has as many micro-batches, and with one that has the batch whole."""
    options = read_json(trial.unbroken(1) / "run.json")["options"]
    remarks = []
    if options["quantization_bits"] != 32 or options["powersgd_rank"]:
        remarks.append("gradients were sent exactly, as quantised ones depend on the number of processes")
        exact = ["--quantization-bits", 32, "--powersgd-rank", 0]
        trial = replace(trial, flags=[*trial.flags, *exact], scratch=trial.scratch / "exact")
    spread = trial.launch(f"other-{processes}", processes, *more) if more else trial.unbroken(processes)
    count = read_json(spread / "results.json")["micro_batches"]
    accumulated = trial.launch(f"accumulated-{count}", 1, "--grad-accum", count)
    two, alike, one = map(read_notes, (spread, accumulated, trial.unbroken(1)))
    if "SyncBatchNorm" in two["seen"]:
        remarks.append("SyncBatchNorm cannot run on a CPU, so plain batch norm took its place")
    many = f"{processes} processes"
    as_many = f"1 process x {count} micro-batches"
    whole = f"1 process with --grad-accum {options['grad_accum']}"

    def failed(reason: str) -> Verdict:
        return Verdict("FAILED", "; ".join([reason, *remarks]))

    if torch.equal(one["first_weights"], one["last_weights"]):
        return failed("the weights of the model that tk.start_run was given do not move, so it trains nothing")
    parts_at = first_difference(two, alike)
    stage = None if parts_at is None else first_stage(two, alike, parts_at)
    # A loss that gathers sees fewer examples under accumulation, so it may differ from the model on.
    if stage and ("gathers" not in two["seen"] or stage in BEFORE_THE_MODEL):
        return failed(f"{many} differ from {as_many}, first in the {stage} of step {parts_at}")

    # Batch norm and dropout make the whole batch differ, and could hide a fault behind that.
    whole_matches = first_difference(two, one) is None
    words = f"{many} match {whole}"
    if not whole_matches:
        held_two, held_one = (read_notes(trial.launch(f"held-{each}", each, held=True)) for each in (processes, 1))
        words = f"as expected, {whole} differs only by its random numbers or batch norm"
        if (step := first_difference(held_two, held_one)) is not None:
            stage = first_stage(held_two, held_one, step)
            words = f"{many} differ from {whole}, first in the {stage} of step {step}"
            if parts_at is not None or stage != STAGES["inputs"]:
                hint = f". {OWN_DIVISOR}" if stage in (STAGES["loss"], "gradients") else ""
                return failed(f"with batch norm and random numbers held equal, {words}{hint}")

    twin = accumulated if parts_at is None else trial.unbroken(1) if whole_matches else None
    if twin and (difference := _difference(_losses(spread), _losses(twin), LOSS_TOLERANCE)):
        return failed(f"the weights agree, but not the logs ({difference})")
    first = f"{many} match {as_many}" if parts_at is None else f"the loss gathers, so {as_many} differs, as it should"
    return Verdict("ok", "; ".join([first, words, *remarks]))


def exact_resume(trial: Trial, processes: int = 2) -> Verdict:
    """Killed between two checkpoints, and then stopped during an evaluation."""
    whole = trial.unbroken(processes)
    total = read_json(whole / "results.json")["steps"]
    if total < 2:
        return Verdict("not checked", "a run of one step cannot be stopped halfway")
    saved_at = total // 2
    broken = trial.launch("broken", processes, "--save-every", saved_at, kill_at=min(total, 2 * saved_at))
    if not list_checkpoints(broken):
        return Verdict("FAILED", "there is no checkpoint to resume from: call tk.end_step(run) after every step")
    trial.launch("broken", processes)

    if difference := _difference(_logs(whole, saved_at), _logs(broken, saved_at), 0):
        return Verdict("FAILED", f"two launches differ even before the resume ({difference})")
    if difference := _difference(_ending(whole) | _logs(whole, total), _ending(broken) | _logs(broken, total), 0):
        return Verdict("FAILED", f"a killed run resumes to another end ({difference})")
    if difference := _difference(_ending(trial.unbroken(1)), _ending(trial.evaluated_again(1)), 0):
        return Verdict("FAILED", f"a run stopped while evaluating resumes to another end ({difference})")
    return Verdict("ok", "a killed run resumes to the same bits")


def _steady(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Without what depends on the clock or on the launch."""
    varying = (
        "_per_second",
        "seconds",
        "wait_share",
        "num_processes",
        "micro_batches",
        "gathered_batch",
        "sent_per_step",
        "settings",
    )
    return {name: value for name, value in figures.items() if not name.endswith(varying)}


def _results(folder: Path) -> dict[str, Any]:
    return _steady(read_json(folder / "results.json"))


def _logs(folder: Path, last_step: float) -> dict[str, Any]:
    rows = [row for row in read_rows(folder) if row["step"] <= last_step]
    return {f"{name} at step {row['step']}": value for row in rows for name, value in _steady(row).items()}


def _losses(folder: Path) -> dict[str, Any]:
    """An accuracy is left out, as rounding can move it by a whole example. Evaluation is the first promise's."""
    logs = _logs(folder, math.inf).items()
    return {name: value for name, value in logs if ("loss" in name or "L_" in name) and not name.startswith("val_")}


def _ending(folder: Path) -> dict[str, Any]:
    """The results, and a checksum of the saved model and of every model in the last checkpoint."""
    checksums = read_json(list_checkpoints(folder)[0] / "progress.json")["files"]
    ending = _results(folder)
    ending |= {f"the checkpoint's {name}": hex(value) for name, value in checksums.items() if name.startswith("model")}
    ending |= {f"model/{file.name}": hex(checksum(file)) for file in folder.glob("model/*.safetensors")}
    return ending


def _difference(ours: Mapping[str, Any], theirs: Mapping[str, Any], tolerance: float) -> str | None:
    """The first metric that differs, in words."""
    for name in {**ours, **theirs}:
        one, other = ours.get(name), theirs.get(name)
        if not _close(one, other, tolerance):
            return f"{name}: {one!s:.40} against {other!s:.40}"
    return None


def _close(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return all(_close(*pair, tolerance) for pair in zip(one, other, strict=True))
    return one == other
