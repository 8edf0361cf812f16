#!/usr/bin/env python
"""Score a meta-continual learner (Lee, Son and Kim 2023) on fresh episodes of the classes it was meta-trained on.

    python scripts/meta_train_score.py -l runs/NAME
    python scripts/meta_train_score.py -l runs/NAME --meta-test --tasks 10 --train-shots 1
    python scripts/meta_train_score.py -l runs/NAME --forgetting
    python scripts/meta_train_score.py -l runs/NAME --data other_photos
    python scripts/meta_train_score.py -l runs/NAME --support few_examples --predict new_photos
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/meta_train_score.py -l runs/NAME

Beside the meta-test score it shows meta-overfitting. The run may be one of train_meta.py or of the authors' trainer.
Writes meta_train_scores.pt, .json and .png into it, and episode.png. Other data is scored as meta-test classes, into
its evaluations/. docs/meta.md has the results.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from tqdm import tqdm

import trainkit as tk
from models.meta import MetaConfig
from trainkit import common, option
from trainkit.tasks.classification import read_part, write_predictions
from trainkit.tasks.meta import (
    AS_OPTIONS,
    IGNORED,
    QUERIES,
    Pool,
    Recipe,
    SavedRun,
    Stream,
    build_learner,
    counts_that_fit,
    draw_episodes,
    examples_in,
    few_shot_logits,
    is_data_of,
    learner_class,
    learner_framing,
    learner_of_run,
    overridden,
    overrules_folder,
    plot_episode,
    plot_forgetting,
    read_pool,
    read_preset,
    read_run,
    scores_along,
    split_classes,
    summarise,
    teach,
    typed,
)

CHANGEABLE = ("tasks", "train_shots", "test_shots", "meta_train_classes", "meta_test_classes")
UNTRAINED = dict(model="ClassIncrementalModel", dataset="digits", x_c=1, x_h=16, x_w=16, tasks=3, eval_iters=2)


@dataclass
class Options(tk.DataOptions):
    omitted = ("workers", "image_size", "unseen_data")
    output_dir: str | None = common("output_dir", None, "-l")
    data: str = common("data", "")
    max_device_gib: float = common("max_device_gib", 16.0)
    model_class: str | None = tk.class_option("the learner that the run trained, if that is your own")
    episodes: int | None = option(None, "how many to score; by default the run's eval_iters x eval_batch_size", low=1)
    meta_test: bool = option(False, "also score the meta-test classes, and give the gap")
    forgetting: bool = option(False, "also score each task after each later one, which takes longer")
    tasks: int | None = option(None, "tasks in an episode; by default the run's", low=1)
    train_shots: int | None = option(None, "train examples of each task; by default the run's", low=1)
    test_shots: int | None = option(None, "test examples of each task; by default the run's", low=1)
    meta_train_classes: list[str] = option([], "names, or a file of them; by default the run's")
    meta_test_classes: list[str] = option([], "the same for the meta-test classes")
    new_classes: bool | None = option(None, "take the classes of --data as unseen, though they have the run's names")
    support: str | None = option(None, "for --predict: a folder with a folder of examples for each class")
    predict: str | None = option(None, "score nothing: classify this folder's images into a CSV")
    allow_unfinished: bool = option(False, "score the newest checkpoint of a run that has not ended")
    batch_size: int | None = option(None, "episodes per batch, over all processes", "--eval-batch-size", low=1)
    grad_accum: int | None = option(None, "micro-batches that a batch is cut into", "--num-bites", low=1)
    model_config: str | None = option(None, "not needed; checked against the run", "-mc")
    data_config: str | None = option(None, "not needed; checked against the run", "-dc")
    override: str = option("", "as 'tasks=10|eval_iters=4'; what shapes the learner must agree with the run", "-o")


def scoring_config(options: Options, saved: dict[str, Any]) -> dict[str, Any]:
    """The run's own config, with the changes that leave it the same learner."""
    for name, family, key in [(options.model_config, "model", "model"), (options.data_config, "data", "dataset")]:
        if not name:
            continue
        theirs = read_preset(name, family).get(key)
        if theirs != saved.get(key):
            raise tk.UserError(f"{name} has {key} {theirs}, and the run has {saved.get(key)}: -l alone is enough")
    config = overridden(saved, options.override)
    for key, value in config.items():
        if key not in (*CHANGEABLE, *AS_OPTIONS, *IGNORED) and value != saved.get(key):
            raise tk.UserError(f"--override sets {key} to {value}, and the run has {saved.get(key)}: leave it out")
    return config | {name: value for name in CHANGEABLE if (value := getattr(options, name))}


def check_split_is_known(recipe: Recipe, identity: str) -> None:
    """An upstream run does not store its split, which follows from the order of the rows in its data."""
    reproducible = recipe.dataset == "omniglot" or recipe.dataset == identity == "cifar100"
    if not (reproducible or recipe.meta_train_classes or recipe.meta_test_classes):
        fix = "give --meta-train-classes or --meta-test-classes"
        if recipe.dataset == "cifar100":
            fix = f"score it on the official files (--data cifar100), or {fix}"
        raise tk.UserError(f"this run's split of {recipe.dataset} depends on the order of its rows: {fix}")


def choose_classes(options: Options, saved: SavedRun, recipe: Recipe, pool: Pool, tasks: int) -> dict[str, list[str]]:
    """The classes of each side to score. Those of other data are all meta-test classes."""
    known = set(map(str, [*recipe.meta_train_classes, *recipe.meta_test_classes]))
    is_other = "data_identity" in saved.stored and not is_data_of(saved.stored, pool.data, tk.data_request(options))
    has_lists = options.meta_train_classes or options.meta_test_classes or "_classes" in options.override
    if options.new_classes or (is_other and not has_lists and not known <= pool.members.keys()):
        seen = set() if options.new_classes else set(map(str, recipe.meta_train_classes))
        if shared := sorted(pool.members.keys() & seen):
            tk.say(f"note: {len(shared)} classes are left out, as the run meta-trained on them, such as {shared[0]!r}")
        if not pool.members.keys() - seen:
            raise tk.UserError("the run meta-trained on all these classes: if they only share names, add --new-classes")
        return {"test": sorted(pool.members.keys() - seen)}
    if is_other and not has_lists and options.new_classes is None:
        raise tk.UserError(
            "--data differs from the run's, and has its classes' names: give --new-classes if they are other classes, "
            "or --new-classes no"
        )
    if not saved.stored and recipe.dataset == "omniglot" and not has_lists and not pool.reserved:
        raise tk.UserError("this run is of Omniglot, and --data does not look like it: add --new-classes to score it")
    if not saved.stored:
        check_split_is_known(recipe, pool.identity)
    return split_classes(pool, recipe, tasks)


@torch.no_grad()
def score(accelerator: Accelerator, net: nn.Module, stream: Stream, episodes: int, micro_batch: int) -> dict[str, Any]:
    """Loss and accuracy: the mean, the half-width of its 95% interval, and the mean at each place in the episode."""
    loader = accelerator.prepare(tk.index_loader(accelerator, episodes, micro_batch))
    sums = torch.zeros((), dtype=torch.float64)  # only sums are kept, so memory stays flat
    squares = torch.zeros((), dtype=torch.float64)
    for indices in tqdm(loader, stream.name, leave=False, disable=not accelerator.is_main_process or None):
        batch = draw_episodes(stream, indices.tolist())  # outside autocast, which would round the rotations
        with accelerator.autocast():
            outcome = net(batch)
        figures = [each.float() for each in (outcome.loss, outcome.correct) if each is not None]
        by_task = torch.stack([each.reshape(len(each), stream.config.tasks, -1).mean(2) for each in figures], 1)
        # One row per episode, so that the repeats which fill the last batch can be dropped.
        by_task = accelerator.gather_for_metrics(by_task).cpu().double()
        sums = sums + by_task.sum(0)
        squares = squares + by_task.mean(2).square().sum(0)

    scores: dict[str, Any] = {}
    for name, task_means, square in zip(("loss", "acc"), sums / episodes, squares.tolist(), strict=False):
        mean = task_means.mean().item()
        if not math.isfinite(mean):
            raise tk.UserError(f"the {name} is not finite: the weights have diverged, or need more than 16 bits")
        # Examples of one episode are not independent, so the spread is that of whole episodes.
        variance = max(0, square / episodes - mean**2)
        half_width = 1.96 * math.sqrt(variance / (episodes - 1)) if episodes > 1 else None
        scores |= {name: mean, f"{name}_ci95": half_width, f"{name}_by_task": task_means.tolist()}
    return scores


@torch.no_grad()
def score_forgetting(accelerator: Accelerator, net: nn.Module, stream: Stream, episodes: int, micro_batch: int) -> dict:
    """On the same episodes as `score`."""
    loader = accelerator.prepare(tk.index_loader(accelerator, episodes, micro_batch))
    rows = []
    for indices in tqdm(loader, "forgetting", leave=False, disable=not accelerator.is_main_process or None):
        batch = draw_episodes(stream, indices.tolist())
        with accelerator.autocast():
            matrices = scores_along(net, batch, stream.config)
        rows.append(accelerator.gather_for_metrics(matrices).cpu())
    return summarise(torch.cat(rows), stream.config.classifies)


def gaps(results: dict[str, Any]) -> dict[str, Any]:
    """Meta-train less meta-test, for each metric that has both."""
    found = {}
    for name in ("loss", "acc", "forgetting"):
        if f"{name}/train" in results and f"{name}/test" in results:
            widths = [results[f"{name}_ci95/train"], results[f"{name}_ci95/test"]]
            found[f"{name}_gap"] = results[f"{name}/train"] - results[f"{name}/test"]
            found[f"{name}_gap_ci95"] = None if None in widths else math.hypot(*widths)
    return found


def say_scores(results: dict[str, Any], sides: list[str]) -> None:
    def cell(mean: float, half_width: float | None) -> str:
        return f"{mean:.4g}" if half_width is None else f"{mean:.4g} ± {half_width:.2g}"

    names = [name for name in ("acc", "loss", "forgetting") if f"{name}/{sides[0]}" in results]
    keys = {f"meta-{side}": (f"/{side}", f"_ci95/{side}") for side in sides}
    if len(sides) == 2:
        keys["gap"] = "_gap", "_gap_ci95"
    rows = []
    for title, endings in keys.items():
        rows.append({"classes": title} | {name: cell(*(results[name + end] for end in endings)) for name in names})
    tk.say_table(rows)


def keep_scores(folder: Path, results: dict[str, Any], settings: dict[str, Any]) -> None:
    """In the original's file, which the next score replaces, and under scores/, where each setting has its own."""
    means = {key: results[key] for key in ("loss/train", "acc/train") if key in results}
    with tk.replacing(folder / "meta_train_scores.pt") as draft, draft.open("wb") as file:
        torch.save(means, file)
    name = "{tasks}-tasks-{train_shots}-shots-{examples}-episodes".format(**settings)
    tk.write_json(folder / "scores" / f"{name}-{tk.digest(settings, list(results))[:8]}.json", results | settings)


def plot_by_task(results: dict[str, Any], path: Path) -> None:
    shown = "acc" if any(key.startswith("acc/") for key in results) else "loss"
    lines = {f"meta-{key.split('/')[1]}": line for key, line in results.items() if key.startswith(f"{shown}_by_task")}
    tk.plot_lines(lines, "task's place in the episode", shown, path)


def predict(accelerator: Accelerator, options: Options, net: nn.Module, config: MetaConfig, run: Path) -> None:
    if not (options.support and options.predict):
        raise tk.UserError("--predict DIR and --support DIR go together: the second has a folder for each class")
    for name in ("data", "episodes", "meta_test", "forgetting", *CHANGEABLE):
        if tk.was_typed(options, name):
            raise tk.UserError(f"{tk.flag(name)} is for scoring episodes, and not for --predict: leave it out")
    framing = learner_framing(config, tk.read_record(run))
    taught = teach(net, config, examples_in(options.support), framing)
    images = tk.load_unlabelled(options.predict, framing.side, white=framing.white, where=options.where)
    images = replace(images, framing=framing, skips_unreadable=True)
    fingerprint = tk.model_fingerprint(net)
    inputs = tk.digest(
        fingerprint, *(Path(each).resolve() for each in (options.support, options.predict)), options.where
    )
    folder = run / "evaluations" / f"{tk.as_word(options.predict)}-{inputs[:8]}"
    tk.on_main(accelerator, tk.claim_folder, folder, ())

    rows = []
    for batch in accelerator.prepare(tk.eval_loader(accelerator, images, options.batch_size or QUERIES)):
        with accelerator.autocast():
            logits = few_shot_logits(taught, batch.images).contiguous()
        rows.append([each.cpu() for each in accelerator.gather_for_metrics((batch.indices, logits))])
    positions, logits = map(torch.cat, zip(*rows, strict=True))
    images = read_part(images, positions, options.max_bad_share)
    confidences, predictions = logits[positions >= 0].softmax(1).max(1)
    write_predictions(folder / "predictions.csv", images, taught.classes, predictions, confidences)
    tk.finish_job(accelerator, options, folder, {"examples": len(images)} | images.bad.counts(), model=fingerprint)


def main(argv: list[str] | None = None) -> None:
    # Set-up, and the run
    options = tk.parse_options(Options, dict(episodes=64, meta_test=True), argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    folder = tk.output_folder(accelerator, options)
    own_class = tk.load_class(options.model_class)
    if options.smoke and not any(folder.glob("*")):
        kind = learner_class(UNTRAINED, own_class)
        tk.say(f"note: --smoke without a run scores an untrained {kind.__name__}")
        weights = kind(typed(tk.config_class(kind, MetaConfig), UNTRAINED)).state_dict()
        saved = SavedRun(UNTRAINED, weights, step=0, stored={"options": {}})
    elif options.output_dir:
        saved = read_run(folder, options.allow_unfinished)
        kind = learner_of_run(folder, saved, own_class)
    else:
        raise tk.UserError("give -l: the folder of the run to score")

    is_finished = (folder / "results.json").exists()
    link = tk.link_to_model(accelerator, options, folder if is_finished else None)

    # The learner
    merged = scoring_config(options, saved.config)
    config = typed(tk.config_class(kind, MetaConfig), merged)
    recipe = typed(Recipe, merged)
    net = build_learner(config, saved.weights, kind).to(accelerator.device).eval()
    if options.predict or options.support:
        predict(accelerator, options, net, config, folder)
        return
    episodes = options.episodes or recipe.eval_iters * recipe.eval_batch_size
    batch_size = options.batch_size or recipe.eval_batch_size
    micro_batch = math.ceil(batch_size / (options.grad_accum or recipe.num_bites))

    # The classes
    pool = None
    split: dict[str, list[str]] = {"train": [], "test": []}
    if config.input_type == "image":
        if options.data and not tk.was_typed(options, "data") and overrules_folder(merged, options.data):
            options.data = ""  # it was only what lay in --dataset-dir
        trained_with = saved.stored.get("options", {})
        options.data = options.data or trained_with.get("data", recipe.dataset)
        options = tk.with_preset(options, tk.as_read_before(options, trained_with))
        options.dataset_dir = options.dataset_dir or trained_with.get("dataset_dir")
        pool = read_pool(accelerator, tk.data_request(options), config, recipe.dataset)
        split = choose_classes(options, saved, recipe, pool, config.tasks)
    is_own_data = "train" in split
    sides = list(split)
    if is_own_data and not options.meta_test:
        sides = ["train"]
    if pool:
        fault, counts = counts_that_fit(pool, config, lambda _: [split[side] for side in sides])
        if fault:
            raise tk.UserError(f"{fault}: use {' '.join(f'{tk.flag(name)} {count}' for name, count in counts.items())}")

    # The output folder. Only a part of the run's is claimed, as its trainer may still be at work.
    settings = {name: getattr(config, name) for name in CHANGEABLE[:3]}
    settings |= {"examples": episodes, "steps": saved.step, "seed": options.seed, "split": tk.digest(split)}
    if pool and not is_own_data:  # the run's own scores stay
        folder = folder / "evaluations" / f"{tk.as_word(options.data)}-{tk.digest(settings, pool.data.fingerprint)[:8]}"
    tk.on_main(accelerator, tk.claim_folder, folder / "scores" if is_own_data else folder, ())

    # Scoring. The meta-train seed is not the trainer's, so that the episodes are fresh.
    seeds = {"train": tk.derive_seed(options.seed, "scoring"), "test": options.seed}
    results: dict[str, Any] = {}
    for side in sides:
        stream = Stream(config, seeds[side], f"meta-{side}", accelerator.device, pool, split[side])
        scores = score(accelerator, net, stream, episodes, micro_batch)
        if options.forgetting:
            scores |= score_forgetting(accelerator, net, stream, episodes, micro_batch)
        results |= {f"{name}/{side}": value for name, value in scores.items()}
    results |= gaps(results)
    say_scores(results, sides)

    # Results
    plot_by_task(results, folder / "meta_train_scores.png")
    if options.forgetting:
        plot_forgetting(results, folder / "forgetting.png")
    plot_episode(net, stream, folder / "episode.png")
    if is_own_data:
        tk.on_main(accelerator, keep_scores, folder, results, settings)
    fingerprints = {"model": tk.model_fingerprint(net), "data": pool.data.fingerprint if pool else "sine"}
    if pool:
        results |= (pool.data.train.bad | pool.data.val.bad).counts()
    name = "meta_train_scores.json" if is_own_data else "results.json"
    tk.finish_job(accelerator, options, folder, results | settings, name, link, **fingerprints)


if __name__ == "__main__":
    main()
