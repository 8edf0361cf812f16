"""Reading a meta-learning run, ours or upstream's."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from models.meta import LEARNERS, MetaConfig
from trainkit.errors import UserError, blame, say
from trainkit.launch.presets import read_yaml
from trainkit.old_runs.runs import read_run_json
from trainkit.run.checkpoints import newest_checkpoint, step_of
from trainkit.run.code import TASKS, changed_files, read_code
from trainkit.store.files import read_json, write_json
from trainkit.store.weights import (
    config_class,
    model_folder,
    read_tensors,
    rebuild,
    refuse_class,
    save_model,
    without_prefixes,
)
from trainkit.tasks.meta.config import AS_OPTIONS
from trainkit.tasks.meta.episodes import made_up_episode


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


def read_weights(path: str, kind: type[nn.Module] | None = None) -> dict[str, Tensor]:
    """From a run of either kind, a model folder, or one ckpt-*.pt. One of ours must have been saved by `kind`."""
    place = Path(path).expanduser()
    if place.is_file():
        return _read_upstream_checkpoint(place)["model"]
    if upstream_checkpoints(place):
        return read_run(place, unfinished=True).weights
    folder = model_folder(place)
    if kind:
        rebuild(folder, kind, config_class(kind, MetaConfig))
    return read_tensors(folder / "model.safetensors")


def learner_of_run(run: Path, saved: SavedRun, own: type[nn.Module] | None) -> type[nn.Module]:
    """That of --model-class, or else that of the run's config. It stops unless that learner trained the run."""
    name = saved.stored.get("architecture")  # upstream's runs have none
    if name and not own and name not in LEARNERS:
        refuse_class(run, name, f"{run} holds a {name}, which is not one of our learners")
    kind = learner_class(saved.config, own)
    for folder in (run / "model", run / "best"):
        if (folder / "config.json").exists():
            rebuild(folder, kind, config_class(kind, MetaConfig))
            return kind

    # A checkpoint has no known answer, so before the first evaluation the code itself is compared.
    if name is None:
        return kind
    edited = [file for file in changed_files(saved.stored, read_code()) if not file.startswith(TASKS)]
    if name != kind.__name__:
        refuse_class(run, name, f"{run} holds a {name}, and this is a {kind.__name__}")
    if edited:
        refuse_class(run, name, f"{edited[0]} has changed since it trained {run}")
    return kind


def learner_class(config: Mapping[str, Any], own: type[nn.Module] | None = None) -> type[nn.Module]:
    """That of --model-class, or else that which the config's `model` names."""
    name = config.get("model")
    if own:
        return own
    if name is None:
        raise UserError("the config names no model: give --model-config a preset such as tf, or give --model-class")
    if not isinstance(name, str) or name not in LEARNERS:
        raise UserError(f"the config: model is {name!r}, and should be one of {', '.join(LEARNERS)}")
    return LEARNERS[name]


def name_in_config(kind: type[nn.Module]) -> str:
    """A subclass of one of our learners gets the episodes that its parent gets."""
    return next((each.__name__ for each in kind.__mro__ if each.__name__ in LEARNERS), kind.__name__)


def build_learner(
    config: MetaConfig, weights: dict[str, Tensor] | None = None, kind: type[nn.Module] | None = None
) -> nn.Module:
    """Weights load strictly, but for the table of positions, which follows from the task and shot counts."""
    model = (kind or LEARNERS[config.model])(config)
    if weights is not None:
        positions = {name: value for name, value in model.state_dict().items() if name == "pos_enc.pe"}
        with blame("the weights do not fit the config", RuntimeError):
            model.load_state_dict(weights | positions)
    return model


def save_learner(model: nn.Module, folder: Path, config: MetaConfig) -> None:
    """With its answer to an episode of noise, and with its config, whether or not it keeps that itself."""
    save_model(model, folder, lambda _: (made_up_episode(config),))
    write_json(folder / "config.json", read_json(folder / "config.json") | asdict(config))
