"""Closer looks at a learner: one episode as a picture, and its forgetting (Chaudhry et al. 2018).

Axes: b episodes, s the tasks seen so far, t the task that is tested.
"""

import math
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from models.meta import LEARNERS, Episodes, MetaConfig
from models.meta.encoders import encode
from trainkit.errors import rank
from trainkit.store.pictures import new_figure, plot_captioned, plot_lines, save_figure
from trainkit.tasks.meta.episodes import Stream, draw_episodes

MOST_TASKS = 8
MOST_SHOTS = 4


def scores_along(learner: Any, episodes: Episodes, config: MetaConfig) -> Tensor:
    """(b, s, t) accuracies, or losses in regression, and NaN for a task that is still to come.

    The learner is given each beginning of the episodes as whole ones, so this serves any learner.
    """
    learner, episodes = _encoded_once(learner, episodes)
    scores = torch.full((len(episodes.train_x), config.tasks, config.tasks), math.nan, device=episodes.train_x.device)
    for seen in range(1, config.tasks + 1):
        train = (each[:, : seen * config.train_shots] for each in (episodes.train_x, episodes.train_y))
        test = (each[:, : seen * config.test_shots] for each in (episodes.test_x, episodes.test_y))
        codebook = None if episodes.codebook is None else episodes.codebook[:, :seen]
        outcome = learner(Episodes(*train, *test, codebook))  # type: ignore[call-arg]
        values = outcome.correct if config.classifies else outcome.loss
        scores[:, seen - 1, :seen] = values.float().reshape(len(values), seen, -1).mean(2)
    return scores


def _encoded_once(learner: Any, episodes: Episodes) -> tuple[Any, Episodes]:
    """The learner without its encoder, and the episodes' features, if that pair gives the learner's own logits.

    In eval mode our encoders treat each example alone, so one pass serves every beginning. A user's may not.
    """
    if type(learner) not in LEARNERS.values() or not hasattr(learner, "x_encoder"):
        return learner, episodes
    train_x, test_x = encode(learner.x_encoder, episodes.train_x, episodes.test_x)
    encoded = episodes._replace(train_x=train_x, test_x=test_x)
    headless = copy(learner)
    headless._modules = learner._modules | {"x_encoder": nn.Identity()}
    if not torch.equal(headless(encoded).logits, learner(episodes).logits):
        return learner, episodes
    return headless, encoded


def summarise(scores: Tensor, classifies: bool) -> dict[str, Any]:
    """From (b, s, t). A task's forgetting is its best earlier score less its last, or for a loss the reverse.

    The best is that of the means over episodes, since the best of one episode's few examples is mostly luck.
    """
    means = scores.mean(0, dtype=torch.float64)
    results: dict[str, Any] = {
        f"{'acc' if classifies else 'loss'}_matrix": [row[: seen + 1] for seen, row in enumerate(means.tolist())]
    }
    if len(means) > 1:
        sign = 1 if classifies else -1
        best = (sign * means[:-1, :-1]).nan_to_num(-math.inf).argmax(0)
        by_episode = sign * (scores[:, best, torch.arange(len(best))] - scores[:, -1, :-1]).double().mean(1)
        half_width = 1.96 * by_episode.std().item() / math.sqrt(len(scores)) if len(scores) > 1 else None
        results |= {"forgetting": by_episode.mean().item(), "forgetting_ci95": half_width}
    return results


def plot_forgetting(results: dict[str, Any], path: Path) -> None:
    """A panel for each matrix among the results. Only the main process draws."""
    matrices = {key: rows for key, rows in results.items() if "_matrix/" in key}
    if rank() != 0:
        return
    figure = new_figure(5 * len(matrices), 4.2)
    for place, (key, rows) in enumerate(matrices.items(), 1):
        name, side = key.split("_matrix/")
        axes = figure.add_subplot(1, len(matrices), place, title=f"meta-{side}", xlabel="task", ylabel="tasks seen")
        square = [row + [math.nan] * (len(rows) - len(row)) for row in rows]
        figure.colorbar(axes.imshow(square, extent=(0.5, len(rows) + 0.5, len(rows) + 0.5, 0.5)), label=name)
        axes.locator_params(integer=True)
    save_figure(figure, path)


@torch.no_grad()
def plot_episode(learner: nn.Module, stream: Stream, path: Path) -> None:
    """A row for each task: examples that the learner was shown, then some it was tested on, with how it did."""
    config = stream.config
    episode = draw_episodes(stream, [0])
    outcome = learner(episode)
    if stream.pool is None:
        first = {"input": episode.test_x[0, 0], "target": episode.test_y[0, 0], "prediction": outcome.logits[0, 0]}
        return plot_lines({name: wave.tolist() for name, wave in first.items()}, "place", "first test example", path)

    verdicts = [f"loss {loss.mean().item():.3g}" for loss in outcome.loss[0].cpu()]
    if outcome.correct is not None:
        verdicts = ["right" if right else "WRONG" for right in outcome.correct[0].tolist()]
    shown = range(min(config.train_shots, MOST_SHOTS))
    tested = range(min(config.test_shots, MOST_SHOTS))
    images, captions = [], []
    for task in range(min(config.tasks, MOST_TASKS)):
        for shot in shown:
            images.append(episode.train_x[0, task * config.train_shots + shot])
            captions.append([f"task {task + 1}: shown"])
        for shot in tested:
            images.append(episode.test_x[0, task * config.test_shots + shot])
            captions.append([f"test: {verdicts[task * config.test_shots + shot]}"])
    plot_captioned(torch.stack(images).expand(-1, 3, -1, -1), captions, path, columns=len(shown) + len(tested))
