"""Episodes as a function of the seed and their index. Only the random numbers are drawn one episode at a time."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.utils.data import DataLoader

from models.meta import Episodes, MetaConfig
from trainkit.errors import UserError
from trainkit.launch.devices import to_device
from trainkit.run.batches import ByStep, worker_settings
from trainkit.run.loop import steps
from trainkit.run.micro_batches import MicroBatches, batch_norms, micro_batch_numbers
from trainkit.run.state import Run
from trainkit.seeds import derive_seed
from trainkit.tasks.meta.classes import Pool

Draws = dict[str, Tensor]  # the random numbers of a batch of episodes


@dataclass(frozen=True)
class Stream:
    """An endless, numbered supply of episodes: of sine waves, or of these `classes` of a `pool`."""

    config: MetaConfig
    seed: int
    name: str  # streams with different names are independent
    device: torch.device
    pool: Pool | None = None
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        config = self.config
        shots = config.train_shots + config.test_shots
        if self.pool is None:
            if config.classifies:
                raise UserError("vector inputs are sine waves, which need output_type vector")
            return
        completing = not config.classifies and config.output_activation == "tanh"
        if config.x_w != config.x_h * (2 if completing else 1):
            raise UserError("x_h should equal x_w, or be half of it for completion (output_activation tanh)")
        needed = {"angle": 2, "tanh": config.x_c * config.x_h * config.x_w}.get(config.output_activation)
        if not config.classifies and config.y_dim != needed:
            raise UserError("image regression needs output_activation angle with y_dim 2, or tanh with x_c x_h x_w")
        if len(self.classes) < config.tasks:
            raise UserError(
                f"there are {len(self.classes)} {self.name} classes, too few for {config.tasks} tasks: "
                "lower tasks, or change meta_test_tasks or the class lists"
            )
        for name in self.classes:
            if (count := len(self.pool.members[name])) < shots:
                raise UserError(f"the class {name!r} has {count} images, and train_shots + test_shots is {shots}")


def draw_episodes(stream: Stream, indices: Sequence[int], attach: bool = False) -> Episodes:
    return episodes_from(stream, _draw(stream, indices), attach)


def _draw(stream: Stream, indices: Sequence[int]) -> Draws:
    draws = [_random_numbers(stream, index) for index in indices]
    return {name: torch.from_numpy(np.stack([each[name] for each in draws])) for name in draws[0]}


def episodes_from(stream: Stream, drawn: Draws, attach: bool = False) -> Episodes:
    """With `attach`, each test example follows a random task from its own on, as the distributed loss has it."""
    config = stream.config
    drawn = to_device(drawn, stream.device)

    if stream.pool is None:
        x, y = _sine_waves(drawn, config)
    else:
        x = stream.pool.pixels[drawn["rows"]]  # (episodes, tasks, shots, channels, side, side)
        if config.classifies:
            y = torch.arange(config.tasks, device=stream.device)[:, None].expand(x.shape[:3])
        elif config.output_activation == "angle":
            angles = 2 * math.pi * (drawn["of_shot"] + drawn["of_task"][..., :1])
            x = rotate(x.flatten(0, 2), angles.flatten()).view(x.shape)
            y = torch.stack([angles.cos(), angles.sin()], -1)
        else:
            y = x[..., config.x_h :, :].flatten(3)
            x = x[..., : config.x_h, :]

    shots = config.train_shots
    return Episodes(
        x[:, :, :shots].flatten(1, 2),
        y[:, :, :shots].flatten(1, 2),
        x[:, :, shots:].flatten(1, 2),
        y[:, :, shots:].flatten(1, 2),
        drawn.get("codebook"),
        drawn["attach"] if attach else None,
    )


def made_up_episode(config: MetaConfig) -> Episodes:
    """One episode of noise, in the form that the config's episodes have."""

    def examples(shots: int) -> tuple[Tensor, Tensor]:
        count = config.tasks * shots
        if config.input_type == "image":
            x = torch.randint(256, (1, count, config.x_c, config.x_h, config.x_w), dtype=torch.uint8)
        else:
            x = torch.randn(1, count, config.x_dim)
        if config.classifies:
            return x, torch.arange(config.tasks).repeat_interleave(shots)[None]
        if config.input_type == "image" and config.output_activation == "tanh":  # an image's lower half
            return x, torch.randint(256, (1, count, config.y_dim), dtype=torch.uint8)
        return x, torch.randn(1, count, config.y_dim)

    codebook = None
    if config.coded:
        places = config.y_vocab ** torch.arange(config.y_len)
        codebook = torch.arange(config.tasks)[None, :, None] // places % config.y_vocab
    return Episodes(*examples(config.train_shots), *examples(config.test_shots), codebook)


def _random_numbers(stream: Stream, index: int) -> dict[str, np.ndarray]:
    config = stream.config
    random = np.random.default_rng(derive_seed(stream.seed, stream.name, index))
    tasks = config.tasks
    shots = config.train_shots + config.test_shots
    drawn: dict[str, np.ndarray] = {
        "of_task": random.random((tasks, 3), np.float32),
        "of_shot": random.random((tasks, shots), np.float32),
        "attach": (random.integers(np.arange(tasks).repeat(config.test_shots), tasks) + 1) * config.train_shots - 1,
    }
    if stream.pool is None:
        drawn["noise"] = random.standard_normal((tasks, shots, config.x_dim), np.float32)
    else:
        chosen = (stream.classes[place] for place in random.choice(len(stream.classes), tasks, replace=False))
        drawn["rows"] = np.stack([random.choice(stream.pool.members[name], shots, replace=False) for name in chosen])
    if config.coded:  # last, so that all learners meet the same examples
        codes = random.choice(config.y_vocab**config.y_len, tasks, replace=False)
        drawn["codebook"] = codes[:, None] // config.y_vocab ** np.arange(config.y_len) % config.y_vocab
    return drawn


def _sine_waves(drawn: dict[str, Tensor], config: MetaConfig) -> tuple[Tensor, Tensor]:
    """A task has a frequency and two phases, and an example an amplitude. Only x is noisy."""
    frequency, x_phase, y_phase = rearrange(drawn["of_task"], "b t three -> three b t 1 1")

    def wave(points: int, phase: Tensor) -> Tensor:
        grid = torch.linspace(0, 10, points, device=phase.device)
        return (drawn["of_shot"][..., None] + 0.5) * torch.sin(2 * math.pi * ((frequency + 0.1) * grid + phase))

    return wave(config.x_dim, x_phase) + 0.1 * drawn["noise"], wave(config.y_dim, y_phase)


def rotate(images: Tensor, angles: Tensor) -> Tensor:
    """Turn square uint8 images counter-clockwise by radians, to the nearest pixel, with white corners."""
    cos, sin = angles.cos(), angles.sin()
    zero = torch.zeros_like(angles)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return (255 - F.grid_sample(255.0 - images, grid, "nearest", align_corners=False)).byte()


@dataclass
class _StepDraws(ByStep):
    """Item n has those of this process's micro-batches in step n."""

    stream: Stream
    batch_size: int
    micro_batches: int
    numbers: list[int]

    def __getitem__(self, step: int) -> list[Draws]:
        episodes = torch.arange((step - 1) * self.batch_size, step * self.batch_size)
        return [_draw(self.stream, each) for each in episodes.view(self.micro_batches, -1)[self.numbers].tolist()]


def episode_draws(run: Run, stream: Stream) -> Iterator[tuple[int, list[Draws]]]:
    """Yields each step that is left, with the random numbers of this process's micro-batches. See `train_batches`."""
    trained = run.progress.step
    norms = batch_norms(run)
    draws = _StepDraws(stream, run.options.batch_size, run.micro_batches, micro_batch_numbers(run))
    workers = 0 if stream.device.type == "cpu" else 2  # a GPU would wait for them
    remaining = range(trained + 1, run.total_steps + 1)
    loader = iter(DataLoader(draws, batch_size=None, sampler=remaining, **worker_settings(workers)))
    for step in steps(run):
        began = time.perf_counter()
        drawn = next(loader) if step > trained else []
        run.clock.interval.waiting += time.perf_counter() - began
        yield step, MicroBatches(run, drawn, norms)
