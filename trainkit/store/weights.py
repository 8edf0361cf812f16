"""Weights: our model folders, and others' files from a path or the Hugging Face hub, which are never able to run code.

A model folder has `model.safetensors`, the `config.json` that rebuilds the network, and its known answer. A model loads
as the network that was saved, or the job stops.
"""

import hashlib
import pickle
import re
import shlex
import zipfile
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, TypeGuard, TypeVar, get_type_hints

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from torch import Tensor, nn

from trainkit.errors import UserError, blame, one_line, say
from trainkit.store.files import FORMAT_VERSION, digest, read_json, with_tuples, write_json
from trainkit.store.known_answer import KNOWN_ANSWER, Example, save_known_answer, wrong_answer

Model = TypeVar("Model", bound=nn.Module)
OUR_KEY = "accelerate_vision"
PROVENANCE = ("_name_or_path", "transformers_version", "hub_origin", "trained_on")  # config keys that change no output


def config_of(model: nn.Module) -> dict[str, Any]:
    """Empty unless the model's `config` is a dataclass."""
    config: Any = getattr(model, "config", None)
    if is_dataclass(config) and not isinstance(config, type):
        return asdict(config)
    return {}


def config_class(kind: type[nn.Module], default: Any = None) -> Any:
    """Return the dataclass with which a model's constructor annotates its argument `config`.

    Args:
        kind: the model's class.
        default: what to return if there is no such annotation.
    """
    annotation = get_type_hints(kind.__init__).get("config")
    return annotation if is_dataclass(annotation) else default


def is_sharded(value: object) -> TypeGuard[Any]:
    """Whether it is a DTensor, or an FSDPModule or such a class. Those two are slow to import."""
    return hasattr(value, "placements") or hasattr(value, "unshard")


def unsharded(tensor: Any) -> Tensor:
    """Waits for all processes, if the tensor is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def class_name(model: nn.Module) -> str:
    """That of the model's own class, and not of the subclass that sharding gives it."""
    return next(kind.__name__ for kind in type(model).__mro__ if not is_sharded(kind))


def model_fingerprint(*models: nn.Module, without: tuple[str, ...] = ()) -> str:
    """Return a hash of every parameter, buffer and config, which does not depend on where they were loaded from.

    Args:
        models: one model, or several that belong together.
        without: leave out the tensors and config keys whose names begin with one of these.
    """
    hashed = hashlib.sha256()
    for model in models:
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            if not name.startswith(without):
                hashed.update(repr((name, tuple(tensor.shape), tensor.dtype)).encode())
                hashed.update(unsharded(tensor.detach()).cpu().flatten().view(torch.uint8).numpy().data)
        for module in model.modules():
            config: Any = getattr(module, "config", None)
            settings = config.to_dict() if hasattr(config, "to_dict") else config_of(module)  # transformers', or ours
            kept = {key: value for key, value in settings.items() if not key.startswith((*PROVENANCE, *without))}
            hashed.update(digest(kept).encode())
    return hashed.hexdigest()[:16]


def save_model(model: nn.Module, folder: Path, example: Example | None = None) -> None:
    """Write a model folder.

    Args:
        model: any module. If its `config` is a dataclass, that is saved too, and `load_model` can rebuild it.
            If it has a method `example_inputs`, its outputs for those are saved, and loading compares them.
        folder: where the files go.
        example: a function of the model that stands in for that method.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # Copies, because safetensors takes neither channels-last nor shared tensors.
    weights = {name: value.detach().cpu().contiguous().clone() for name, value in model.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    header = {"format_version": FORMAT_VERSION, "architecture": class_name(model)}
    write_json(folder / "config.json", header | config_of(model))
    save_known_answer(model, folder, example)


def model_folder(path: str | Path) -> Path:
    """`path` itself, or the final model of the run at `path`, or for a hub id a copy in the hub's cache."""
    if is_hub_name(str(path), 2) and not str(path).startswith("runs/"):
        return _download_model(str(path))
    path = Path(path).expanduser()
    for folder in (path, path / "model"):
        if (folder / "config.json").is_file():
            return folder
    if (path / "run.json").is_file():
        message = f"the run {path} has not finished: finish it"
        if (path / "best").exists():
            message += f", or give {path / 'best'}"
        raise UserError(message)
    raise UserError(f"{path} holds no model: give a run folder, or its model or best folder")


def _download_model(repository: str) -> Path:
    """Its settings and its tensors, and no file that could hold code."""
    hub_file(repository, "config.json")
    with blame(f"cannot fetch {repository} from the hub", Exception):
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))


def read_config(folder: Path) -> dict[str, Any]:
    """Our settings of a model. A folder in timm's format has them under a key of their own."""
    settings = read_json(folder / "config.json")
    return settings.get(OUR_KEY, settings)


def load_model(path: str | Path, kind: type[Model], *others: type[Model]) -> Model:
    """Rebuild a saved model on the CPU, in eval mode. It stops if the class is not the network that was saved.

    Args:
        path: a run, a model folder or a hub id.
        kind: the model's class, whose constructor takes one dataclass called `config`.
        others: further classes that it may be.
    """
    folder = model_folder(path)
    saved_name = read_config(folder).get("architecture")
    kind = next((other for other in others if other.__name__ == saved_name), kind)
    if config_class(kind) is None:
        raise UserError(
            f"{kind.__name__} takes no dataclass called `config`, so it cannot be rebuilt from {folder}: "
            f"build it yourself, and fill it with tk.load_weights(model, {str(path)!r})"
        )
    return rebuild(folder, kind, config_class(kind))


def rebuild(folder: Path, kind: type[Model], config_kind: Any, flag: str = "--model-class", **changes: Any) -> Model:
    """`load_model` for the tasks. `flag` is that which names the class, and `changes` replace values of the config."""
    settings = read_config(folder)
    settings.pop("format_version", None)
    settings.pop("weights_prefix", None)
    saved_name = settings.pop("architecture", None)
    if saved_name is None:
        raise UserError(f"{folder} holds a model of another kind, and this needs a {kind.__name__}")
    # A subclass may load its parent's model, as long as the known answer can vouch for it.
    candidates = kind.__mro__ if (folder / KNOWN_ANSWER).exists() else (kind,)
    if saved_name not in [each.__name__ for each in candidates]:
        refuse_class(folder, saved_name, f"{folder} holds a {saved_name}, and this needs a {kind.__name__}", flag)

    weights = _read_weights(folder)
    fault: str | None
    try:
        model = kind(config_kind(**with_tuples(settings) | changes))
        model.load_state_dict(weights)
    except (TypeError, ValueError, RuntimeError) as error:
        fault = " ".join(str(error).split())[:300]
    else:
        fault = wrong_answer(model, folder, list(weights.values()))
    if fault:
        refuse_class(folder, saved_name, f"cannot load {folder} into this {kind.__name__}: {fault}", flag)
    return model.eval()


def _read_weights(folder: Path) -> dict[str, Tensor]:
    with blame(f"cannot load {folder}", OSError, SafetensorError):
        weights = safetensors.torch.load_file(folder / "model.safetensors")
    prefix = read_config(folder).get("weights_prefix", "")
    return {prefix + name: value for name, value in weights.items()}


def refuse_class(folder: Path, saved_name: str, cause: str, flag: str = "--model-class") -> NoReturn:
    """Stop, with the flag that loads the model in `folder` as the network that it was."""
    file = _runs_copy_of_class(folder, saved_name) or "YOUR_FILE.py"
    raise UserError(
        f"{cause}.\nIf it was trained with a network of your own, or before an edit, give the class that saved it:\n"
        f"  {flag} {shlex.quote(f'{file}:{saved_name}')}\n"
        "That class must hold the whole edit, also any change that a script made to the model after building it."
    )


def _runs_copy_of_class(folder: Path, name: str) -> Path | None:
    """The file that defines the class, in the newest code of the run that `folder` lies in. It is only read."""
    folder = folder.resolve()
    run = next((place for place in (folder, *folder.parents[:4]) if (place / "run.json").is_file()), None)
    if run is None:
        return None
    root = run / "code" / Path(str(read_json(run / "run.json").get("code"))).name
    definition = re.compile(rf"^class {re.escape(name)}\b".encode(), re.MULTILINE)
    files = [file for file in sorted(root.rglob("*.py")) if definition.search(file.read_bytes())]
    # A copied file keeps the stock class's name, and the stock file is in the run too.
    return min(files, key=lambda file: file.is_relative_to(root / "models"), default=None)


def load_weights(model: nn.Module, path: str | Path) -> None:
    """Load saved weights into a model that you have built, which needs no `config`.

    Args:
        model: it must have the same tensors as the saved one, and give its known answer.
        path: a run, or a model folder.
    """
    folder = model_folder(path)
    weights = _read_weights(folder)
    subject = f"cannot load {folder} into this {type(model).__name__}"
    with blame(subject, RuntimeError):
        model.load_state_dict(weights)
    if fault := wrong_answer(model, folder, list(weights.values())):
        raise UserError(
            f"{subject}: {fault}.\nUse the code that saved it, which its run keeps in code/. To start another network "
            f"from these weights on purpose, give a copy of the folder without its {KNOWN_ANSWER}."
        )


def copy_weights(source: nn.Module, model: nn.Module, fresh: tuple[str, ...] = ()) -> None:
    """Start one model from the weights of another.

    Args:
        source: the trained model.
        model: the model to fill.
        fresh: tensors whose names begin with one of these keep their values, as a head for other classes does.
    """
    theirs = {name: value for name, value in source.state_dict().items() if not name.startswith(fresh)}
    ours = {name: value for name, value in model.state_dict().items() if not name.startswith(fresh)}
    for name in sorted(theirs.keys() | ours.keys()):
        there = _shape_in(theirs, name)
        here = _shape_in(ours, name)
        if there != here:
            raise UserError(f"--init-from: {name} is {there} there and {here} here: use that model's options")
    model.load_state_dict(model.state_dict() | theirs)
    if fresh:
        say(f"note: --init-from has other classes, so {', '.join(name.rstrip('.') for name in fresh)} starts afresh")


def _shape_in(state: dict[str, Tensor], name: str) -> tuple[int, ...] | str:
    return tuple(state[name].shape) if name in state else "absent"


def is_hub_name(name: str, parts: int) -> bool:
    """Whether `name` has the form owner/repository (2 parts) or owner/repository/file (3), and is no local path."""
    pattern = "/".join([r"\w[\w.-]*"] * parts)
    owner = name.partition("/")[0]
    return bool(re.fullmatch(pattern, name)) and not Path(owner).exists()


def hub_file(repository: str, *names: str) -> Path:
    """The first of `names` that the repository has, downloaded into the hub's cache."""
    for name in names:
        try:
            return Path(hf_hub_download(repository, name))
        except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
            failure = error
    raise UserError(
        f"{repository} is no local path, and its {names[0]} could not be fetched from the hub "
        f"({one_line(failure)[:160]}): check the name, or download it and give its path"
    ) from failure


def optional_hub_file(repository: str, name: str) -> Path | None:
    with blame(f"cannot fetch {name} of {repository}", Exception), suppress(EntryNotFoundError):
        return Path(hf_hub_download(repository, name))
    return None


def read_tensors(path: Path) -> dict[str, Any]:
    """A safetensors file or a dict from `torch.save`, on the CPU, without DDP's or the compiler's name prefixes."""
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is not a file of plain tensors, and loading it could run code: refused") from error
    except Exception as error:  # a file of another kind can fail anywhere in the reader
        raise UserError(f"{path} is not a whole PyTorch checkpoint ({one_line(error)[:160]})") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    return without_prefixes(content)


def without_prefixes(state: dict[str, Any]) -> dict[str, Any]:
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): value for name, value in state.items()}
