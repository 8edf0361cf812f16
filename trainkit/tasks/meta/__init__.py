"""What the meta-learning trainer and scorer share: configs, episodes, and reading runs."""

from trainkit.launch.presets import whole
from trainkit.old_runs.datasets import is_data_of
from trainkit.tasks.meta.classes import Pool, counts_that_fit, overrules_folder, read_pool, split_classes
from trainkit.tasks.meta.config import (
    AS_OPTIONS,
    IGNORED,
    Recipe,
    check_keys,
    options_in,
    overridden,
    read_preset,
    typed,
)
from trainkit.tasks.meta.episodes import Stream, draw_episodes, episode_draws, episodes_from
from trainkit.tasks.meta.few_shot import QUERIES, examples_in, few_shot_logits, learner_framing, teach
from trainkit.tasks.meta.reports import plot_episode, plot_forgetting, scores_along, summarise
from trainkit.tasks.meta.runs import (
    SavedRun,
    build_learner,
    learner_class,
    learner_of_run,
    name_in_config,
    read_run,
    read_weights,
    save_learner,
    upstream_checkpoints,
)

__all__ = ["AS_OPTIONS", "IGNORED", "QUERIES", "Pool", "Recipe", "SavedRun", "Stream", "build_learner", "check_keys"]
__all__ += ["counts_that_fit", "draw_episodes", "episode_draws", "episodes_from", "examples_in", "few_shot_logits"]
__all__ += ["is_data_of", "learner_class", "learner_framing", "learner_of_run", "name_in_config", "options_in"]
__all__ += ["overridden", "overrules_folder", "plot_episode", "plot_forgetting", "read_pool", "read_preset", "read_run"]
__all__ += ["read_weights", "save_learner", "scores_along", "split_classes", "summarise", "teach", "typed"]
__all__ += ["upstream_checkpoints", "whole"]
