"""What all learners share: their settings, what goes in and comes out, and the losses."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["Episodes", "MetaConfig", "Outcome"]


@dataclass(frozen=True)
class MetaConfig:
    """The names are the keys of the YAML files."""

    model: str  # the learner's class
    # An episode
    tasks: int = 20
    train_shots: int = 5
    test_shots: int = 5
    input_type: Literal["image", "vector"] = "image"
    output_type: Literal["class", "vector"] = "class"
    output_activation: Literal["none", "tanh", "angle"] = "none"
    x_c: int = 3
    x_h: int = 32
    x_w: int = 32
    x_dim: int = 50
    y_dim: int = 50
    y_vocab: int = 20  # a class label is a code of y_len tokens from this vocabulary
    y_len: int = 1
    # The encoder
    hidden_dim: int = 512
    x_encoder: Literal["CnnEncoder", "ResNetEncoder", "MlpEncoder"] = "CnnEncoder"  # vectors always get the MLP
    resnet_layers: tuple[int, ...] = (2, 2, 2, 2)
    # ContinualTransformer
    tf_attn: Literal["vanilla", "elu", "favor"] = "vanilla"
    tf_layers: int = 4
    tf_heads: int = 8
    tf_ff_dim: int = 1024
    tf_dropout: float = 0.1
    tf_ln: bool = False
    qk_dim: int = 64
    v_dim: int = 64
    attn_loss_heads: int = 4
    distributed_loss_weighted: bool = False
    favor_dim: int = 128
    favor_stabilize: bool = False
    favor_redraw: int = 10**9  # steps between draws of the random features
    # OML and ANML
    inner_lr: float = 0.03
    learnable_lr: bool = True
    fast_dim: int | None = None  # hidden_dim by default
    fast_layers: int = 2
    # ClassIncrementalModel
    cil_core: Literal["PrototypicalNetwork", "GeMCL"] = "PrototypicalNetwork"
    map: bool = False

    def __post_init__(self) -> None:
        images = self.input_type == "image"
        rules = {
            f"y_vocab {self.y_vocab} and y_len {self.y_len} make too few label codes for {self.tasks} tasks": (
                not self.coded or self.y_vocab ** min(self.y_len, 64) >= self.tasks
            ),
            "y_vocab ** y_len must be under 2 ** 62": self.y_vocab ** min(self.y_len, 64) < 2**62,
            f"{self.model} takes y_len 1": self.y_len == 1 or not self.coded or self.model == "ContinualTransformer",
            "ClassIncrementalModel needs images with class labels": (
                self.model != "ClassIncrementalModel" or (images and self.classifies)
            ),
            "x_h and x_w must be multiples of 16": not images or self.x_h % 16 == self.x_w % 16 == 0,
            "x_encoder MlpEncoder reads vectors, not images": not images or self.x_encoder != "MlpEncoder",
            "resnet_layers must be four counts": len(self.resnet_layers) == 4,
            "fast_layers must be at least 2": self.fast_layers >= 2,
            "favor_dim must be even": self.favor_dim % 2 == 0,
            "inner_lr must be above 0": self.inner_lr > 0,
            "tf_dropout must be under 1": self.tf_dropout < 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def classifies(self) -> bool:
        return self.output_type == "class"

    @property
    def coded(self) -> bool:
        """Whether the learner predicts a random code for each class. The others predict the task's number."""
        return self.classifies and self.model in ("ContinualTransformer", "OML", "ANML")

    @property
    def features(self) -> int:
        """The width of an encoder's output."""
        if self.input_type == "vector":
            return self.hidden_dim
        return 256 * (self.x_h // 16) * (self.x_w // 16)  # 256 channels, after four halvings

    @property
    def outputs(self) -> int:
        return self.y_vocab if self.classifies else self.y_dim


class Episodes(NamedTuple):
    """Examples are grouped by task, in the same order for training and testing."""

    train_x: Tensor  # (b, n, ...): uint8 images or float vectors
    train_y: Tensor  # (b, n) task numbers, or (b, n, y_dim)
    test_x: Tensor
    test_y: Tensor
    codebook: Tensor | None = None  # (b, t, l): each task's label code
    attach: Tensor | None = None  # (b, m): the last train example that each test example sees; by default all


class Outcome(NamedTuple):
    logits: Tensor  # (b, m, outputs); (b, m, l, v) from the transformer on classes
    loss: Tensor  # (b, m); (b, m, l) from the transformer on classes
    correct: Tensor | None  # (b, m), on classes
    attn_losses: Tensor | None = None  # (layers,)


def scaled(values: Tensor) -> Tensor:
    """Pixels to [-1, 1]; anything else as it is."""
    return values * (2 / 255) - 1 if values.dtype == torch.uint8 else values


def targets(episodes: Episodes, config: MetaConfig) -> tuple[Tensor, Tensor]:
    """The train and test targets: codes (b, examples, l), or vectors (b, examples, y_dim)."""
    train = episodes.train_y
    test = episodes.test_y
    codebook = episodes.codebook
    if not config.classifies:
        return scaled(train), scaled(test)
    assert codebook is not None, "label codes are drawn only for the learners of -mc tf, oml and anml"
    return codebook.take_along_dim(train[..., None], 1), codebook.take_along_dim(test[..., None], 1)


def example_losses(z: Tensor, target: Tensor, config: MetaConfig) -> Tensor:
    """z: (..., outputs), and its target: (..., 1) code tokens or (..., y_dim) -> (...)."""
    if config.classifies:  # the cross-entropy
        return -z.log_softmax(-1).gather(-1, target).squeeze(-1)
    if config.output_activation == "angle":  # 1 - the cosine. The target has length 1
        return 1 - (z * target).sum(-1) / torch.linalg.vector_norm(z, dim=-1).clamp(min=0.1)
    if config.output_activation == "tanh":
        z = z.tanh()
    return F.mse_loss(z, target, reduction="none").mean(-1)


def outcome(z: Tensor, target: Tensor, config: MetaConfig) -> Outcome:
    """What a learner returns, from its (b, m, outputs) predictions and their targets, as in `example_losses`."""
    z = z.float()
    loss = example_losses(z, target, config)
    if config.classifies:
        return Outcome(z, loss, correct=z.argmax(-1) == target[..., 0])
    if config.output_activation == "tanh":
        z = z.tanh()
    return Outcome(z, loss, correct=None)
