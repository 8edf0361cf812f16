"""Weights that others made: from a path or the Hugging Face hub, and never able to run code."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

from trainkit.errors import UserError, one_line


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
