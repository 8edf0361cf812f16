"""A saved model keeps its outputs for one made-up input, and loading computes them again.

That shows whether the loading code is the network that was saved, wherever an edit was made. A comment, another
device or an upgrade passes. The input is seeded noise, so it tells nothing about the training data.
"""

import json
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.errors import UserError, blame, one_line

KNOWN_ANSWER = "known_answer.safetensors"
TOLERANCE = 1e-3  # relative. Another kernel moves an answer by about 1e-6, and another activation by 4e-3 or more
VALUES_KEPT = 256  # of each output
NUDGE = 1e-5  # the relative change of the weights by which a model's sensitivity to rounding is measured
LARGEST_NUDGED = 2**16  # elements. Larger weights are left alone, which saves copying them
MOST_PRODUCTS = 2**37  # in a transformer's example: parameters times tokens

Example = Callable[[Any], Sequence[Any]]  # from a model to made-up arguments for it


@contextmanager
def evaluating(model: nn.Module, seed: int = 0) -> Iterator[None]:
    """Eval mode without gradients, compilation or TF32. The modes and the random generators are restored afterwards."""
    device = device_of(model)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        torch.default_generator.manual_seed(seed)
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            stack.callback(setattr, module, "_compiled_call_impl", module._compiled_call_impl)
            module.training = False
            module._compiled_call_impl = None  # that of `module.compile()`
        if device.type == "cuda":
            stack.enter_context(_without_tf32())
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has two sets of switches for it, and refuses to read the older once a script has used the newer."""
    backends: Any = torch.backends
    switches: list[Any] = [backends.cuda.matmul, backends.cudnn]
    name = "allow_tf32"
    off: bool | str = False
    try:
        before = [switch.allow_tf32 for switch in switches]
    except RuntimeError:
        switches = [backends.cuda.matmul, backends.cudnn.conv]
        name, off = "fp32_precision", "ieee"
        before = [switch.fp32_precision for switch in switches]
    with ExitStack() as stack:
        for switch, value in zip(switches, before, strict=True):
            stack.callback(setattr, switch, name, value)
            setattr(switch, name, off)
        yield


@contextmanager
def without_autocast(model: nn.Module) -> Iterator[None]:
    """Also without the autocast that `accelerator.prepare` wraps around a model's `forward`."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device_of(model).type, enabled=False))
        for module in model.modules():
            if original := vars(module).get("_original_forward"):
                stack.callback(setattr, module, "forward", module.forward)
                module.forward = original
        yield


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.zeros(0)).device


def affordable_tokens(model: nn.Module) -> int:
    """How long a transformer's example may be, if it is to take a few seconds on a CPU."""
    return max(16, MOST_PRODUCTS // sum(parameter.numel() for parameter in model.parameters()))


def example_inputs(model: nn.Module, example: Example | None = None) -> Sequence[Any] | None:
    """From the model's own `example_inputs` method, or else from `example`. None if there is neither."""
    example = getattr(type(model), "example_inputs", example)
    if example is None:
        return None
    with evaluating(model):
        return example(model)


def answer(model: nn.Module, inputs: Sequence[Any], seed: int = 0) -> list[Tensor]:
    """Some values of each floating-point output, computed in full precision.

    A model whose `forward` jumps under rounding, as a quantiser's does, answers with its `smooth_forward`.
    """
    inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device_of(model), copy=True), inputs)
    with evaluating(model, seed), without_autocast(model):
        outputs = getattr(model, "smooth_forward", model)(*inputs)
    floats = [each for each in tree_leaves(outputs) if isinstance(each, Tensor) and each.is_floating_point()]
    return [some_values(each) for each in floats if each.numel()]


def some_values(output: Tensor) -> Tensor:
    values = output.detach().flatten().cpu().float().nan_to_num(0, 0, 0)
    places = torch.linspace(0, len(values) - 1, min(VALUES_KEPT, len(values)), dtype=torch.float64).long()
    return values[places]


def difference(expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """The greatest relative distance between two lists of outputs. Outputs of other shapes are infinitely far."""
    if [each.shape for each in expected] != [each.shape for each in found]:
        return float("inf")
    pairs = [(one.cpu().double(), other.cpu().double()) for one, other in zip(expected, found, strict=True)]
    distances = [(one - other).norm() / one.norm().clamp(min=1e-4) for one, other in pairs]
    return float(max(distances, default=0.0))


def _sensitivity(model: nn.Module, inputs: Sequence[Any], outputs: list[Tensor]) -> float:
    """How far the answer moves with nudged weights and another seed. A long inner loop can amplify rounding."""
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.numel() <= LARGEST_NUDGED:
                stack.callback(setattr, parameter, "data", parameter.data)
                noise = torch.randn(parameter.shape, generator=generator).to(parameter)
                parameter.data = parameter.data * (1 + NUDGE * noise)
        return difference(outputs, answer(model, inputs, seed=1))


def save_known_answer(model: nn.Module, folder: Path, example: Example | None = None) -> None:
    """Write the file, unless nothing supplies an input. An argument is a tensor, or a named tuple of tensors."""
    inputs = example_inputs(model, example)
    if inputs is None:
        (folder / KNOWN_ANSWER).unlink(missing_ok=True)  # that of a model which was saved here before
        return
    advice = (
        f"{type(model).__name__} fails on the input that is saved with it: give it an `example_inputs` that suits it"
    )
    with blame(advice, TypeError, ValueError, RuntimeError, AssertionError, IndexError):
        outputs = answer(model, inputs)
    tolerance = max(TOLERANCE, 10 * _sensitivity(model, inputs, outputs))

    tensors = {f"output.{index}": output for index, output in enumerate(outputs)}
    tensors["tolerance"] = torch.tensor(tolerance)
    arguments = []  # for each, the names of its fields, or None for a plain tensor
    for index, argument in enumerate(inputs):
        arguments.append(getattr(argument, "_fields", None))
        parts = argument._asdict() if arguments[-1] else {"": argument}
        for name, part in parts.items():
            if part is not None:
                tensors[f"input.{index}.{name}"] = torch.as_tensor(part).cpu().contiguous().clone()
    layout = {"arguments": arguments, "outputs": len(outputs)}
    safetensors.torch.save_file(tensors, folder / KNOWN_ANSWER, metadata={"layout": json.dumps(layout)})


def _read(path: Path) -> tuple[list[Any], list[Tensor], float]:
    """The inputs, the outputs and the tolerance."""
    tensors = safetensors.torch.load_file(path)
    with safe_open(path, "pt") as file:
        layout = json.loads(file.metadata()["layout"])
    inputs: list[Any] = []
    for index, fields in enumerate(layout["arguments"]):
        if fields is None:
            inputs.append(tensors.get(f"input.{index}."))
        else:
            parts = [tensors.get(f"input.{index}.{name}") for name in fields]
            inputs.append(namedtuple("Argument", fields)(*parts))  # type: ignore[arg-type]
    outputs = [tensors[f"output.{index}"] for index in range(layout["outputs"])]
    return inputs, outputs, tensors["tolerance"].item()


def wrong_answer(model: nn.Module, folder: Path, stored_weights: Sequence[Tensor] = ()) -> str | None:
    """How a loaded model departs from the folder's known answer. None if it agrees, or if the folder has none.

    `stored_weights` are those of the file. If they were converted to 16 bits, the tolerance allows for that.
    """
    path = folder / KNOWN_ANSWER
    if not path.exists() or device_of(model).type == "meta":  # under sharding, only the main process has weights
        return None
    with blame(f"{path} is damaged", SafetensorError, OSError, KeyError, TypeError, ValueError):
        inputs, expected, tolerance = _read(path)
    dtypes = {weight.dtype for weight in stored_weights if weight.is_floating_point()}
    tolerance = max([tolerance, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])

    try:
        distance = difference(expected, answer(model, inputs))
    except (TypeError, ValueError, RuntimeError, AssertionError, IndexError, UserError) as error:
        return f"it fails on the saved model's example input ({one_line(error)[:160]})"
    if distance == float("inf"):
        return "its outputs have other shapes than the saved model's"
    if distance > tolerance:
        return f"its outputs differ from the saved model's by {distance:.2%}"
    return None
