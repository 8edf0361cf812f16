"""Reading a meta-learning run, ours or upstream's."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from models.meta import LEARNERS, MetaConfig
from trainkit.errors import UserError, blame, say
from trainkit.launch.presets import read_yaml
from trainkit.old_runs.runs import read_run_json
from trainkit.run.checkpoints import newest_checkpoint, step_of
from trainkit.store.files import read_json
from trainkit.store.weights import model_folder, read_tensors, without_prefixes
from trainkit.tasks.meta.config import AS_OPTIONS


@dataclass(frozen=True)
class SavedRun:
    config: dict[str, Any]
    weights: dict[str, Tensor]
    step: int
    stored: dict[str, Any]  # its run.json; empty for upstream's runs


def upstream_checkpoints(folder: Path) -> dict[int, Path]:
    """By step. As text, ckpt-997500 would sort after ckpt-1000000."""
    found = (re.fullmatch(r"ckpt-(\d+)\.pt", path.name) for path in folder.glob("ckpt-*.pt"))
    return {int(match[1]): folder / match[0] for match in found if match}


def read_run(folder: Path, unfinished: bool = False) -> SavedRun:
    """The final weights; with `unfinished`, the newest."""
    if (folder / "run.json").exists():
        return _read_ours(folder, unfinished)
    return _read_upstreams(folder, unfinished)


def _read_ours(folder: Path, unfinished: bool) -> SavedRun:
    stored = read_run_json(folder)
    options = stored["options"]
    if not isinstance(options.get("config"), dict):
        raise UserError(f"{folder} is not a run of train_meta.py")
    config = options["config"] | {key: options[name] for key, name in AS_OPTIONS.items()}
    if (folder / "results.json").exists():
        weights = folder / "model"
        step = read_json(folder / "results.json")["steps"]
    elif checkpoint := newest_checkpoint(folder):
        weights = checkpoint
        step = step_of(checkpoint)
        _check_allowed(folder, step, stored["total_steps"], unfinished)
    else:
        raise UserError(f"{folder} has no checkpoint yet")
    return SavedRun(config, read_tensors(weights / "model.safetensors"), step, stored)


def _read_upstreams(folder: Path, unfinished: bool) -> SavedRun:
    if not (checkpoints := upstream_checkpoints(folder)):
        raise UserError(f"{folder} holds no run: it has neither run.json nor a ckpt-*.pt")
    step = max(checkpoints)
    content = _read_upstream_checkpoint(checkpoints[step])
    # config.yaml first: the checkpoint's copy has one process's batch sizes.
    config = read_yaml(folder / "config.yaml") if (folder / "config.yaml").exists() else content.get("config", {})
    if step < (total := config.get("max_train_steps", step)):
        _check_allowed(folder, step, total, unfinished or (folder / "completed.yaml").exists())
    config["y_vocab"] = config.get("y_vocab") or config.get("tasks")
    return SavedRun(config, content["model"], step, stored={})


def _read_upstream_checkpoint(path: Path) -> dict[str, Any]:
    content = read_tensors(path)
    if not isinstance(content.get("model"), dict):
        raise UserError(f"{path} is not a meta-learning checkpoint: it has no `model`")
    return content | {"model": without_prefixes(content["model"])}


def _check_allowed(folder: Path, step: int, total: int, allowed: bool) -> None:
    if not allowed:
        raise UserError(f"{folder} is unfinished, at step {step} of {total}: finish it, or pass --allow-unfinished")
    say(f"note: the newest checkpoint is from step {step} of {total}")


def read_weights(path: str) -> dict[str, Tensor]:
    """From a run of either kind, a model folder, or one ckpt-*.pt."""
    place = Path(path).expanduser()
    if place.is_file():
        return _read_upstream_checkpoint(place)["model"]
    if upstream_checkpoints(place):
        return read_run(place, unfinished=True).weights
    return read_tensors(model_folder(place) / "model.safetensors")


def build_learner(config: MetaConfig, weights: dict[str, Tensor] | None = None) -> nn.Module:
    """Weights load strictly, but for the table of positions, which follows from the task and shot counts."""
    model = LEARNERS[config.model](config)
    if weights is not None:
        positions = {name: value for name, value in model.state_dict().items() if name == "pos_enc.pe"}
        with blame("the weights do not fit the config", RuntimeError):
            model.load_state_dict(weights | positions)
    return model
