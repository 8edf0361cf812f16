#!/usr/bin/env python
"""Meta-train a continual learner (Lee, Son and Kim 2023): a transformer, OML, ANML, prototypes, GeMCL or ALPaCA.

    python scripts/train_meta.py --smoke
    python scripts/train_meta.py -mc pn -dc omniglot -l runs/pn -o 'max_train_steps=400|batch_size=2|optim_args.lr=1e-3'
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/train_meta.py -mc tf -dc cifar100 -l runs/tf

A flag beats -o, which beats the YAML. Batch sizes count episodes, and as those never run out, an epoch is 1,000 steps.
The same command resumes a stopped run, and meta_train_score.py scores a finished one. docs/meta.md has the results.
"""

import math
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

import trainkit as tk
from models.meta import MetaConfig
from models.muon import MuonAdamW
from trainkit import common, option
from trainkit.tasks.meta import (
    AS_OPTIONS,
    IGNORED,
    Pool,
    Recipe,
    Stream,
    build_learner,
    check_keys,
    counts_that_fit,
    draw_episodes,
    episode_draws,
    episodes_from,
    learner_class,
    name_in_config,
    options_in,
    overridden,
    overrules_folder,
    read_pool,
    read_preset,
    read_weights,
    save_learner,
    split_classes,
    typed,
    upstream_checkpoints,
    whole,
)

STEPS_PER_EPOCH = 1000
DATA_PRESETS = ("sine", "omniglot", "cifar100", "digits")  # each has a data config of its own name


@dataclass
class Options(tk.TrainOptions):
    omitted = ("workers",)
    model_config: str = option("tf", "a preset's name or a YAML file", "-mc", free=True)
    model_class: str | None = tk.class_option("a learner of your own; -mc is then base by default")
    data_config: str | None = option(
        None, "the same for the data; by default sine, or to suit --data", "-dc", free=True
    )
    override: str = option("", "changes to the config, as 'tasks=100|optim_args.lr=1e-3'", "-o", free=True)
    output_dir: str | None = common("output_dir", None, "-l")
    data: str = common("data", "")
    tf32: bool = option(True, "TF32 for a GPU's matrix products and convolutions", free=True)
    max_device_gib: float = common("max_device_gib", 16.0)
    batch_size: int = common("batch_size", 16)
    grad_accum: int = common("grad_accum", 1, "--num-bites")
    epochs: float = common("epochs", 50.0)
    max_steps: int | None = common("max_steps", None, "--max-train-steps")
    save_every: int = common("save_every", 2500, "--ckpt-interval")
    eval_every: int | None = common("eval_every", None, "--eval-interval")
    log_every: int = common("log_every", 250, "--summary-interval")
    eval_batch_size: int = option(32, "episodes per evaluation batch, over all processes", low=1, free=True)
    eval_iters: int = option(32, "batches in an evaluation", low=1, free=True)
    meta_train_classes: list[str] = option([], "names, or a file of them; by default all the others", free=True)
    meta_test_classes: list[str] = option([], "the same; with neither list, the original's split", free=True)
    frozen_bn: bool = option(False, "batch norm keeps its statistics, so the number of micro-batches does not matter")
    config: dict[str, Any] = field(init=False, default_factory=dict)  # the other keys, resolved; stored with the run


SMOKE = dict(hidden_dim=64, tf_layers=2, tf_heads=4, tf_ff_dim=64, qk_dim=16, v_dim=16, favor_dim=16, fast_dim=32)
SMOKE |= dict(tf_ln=True, attn_loss_heads=2, tf_dropout=0)  # so that it leaves the loss's plateau within seconds
SMOKE |= dict(tasks=3, train_shots=2, test_shots=2)
SMOKE |= dict(batch_size=8, max_train_steps=400, summary_interval=50, eval_iters=2)


def data_config_name(flags: Options) -> str:
    if flags.data_config:
        return flags.data_config
    if flags.data:
        return flags.data if flags.data in DATA_PRESETS else "images"
    return "digits" if flags.smoke else "sine"


def resized(config: dict[str, Any], side: int) -> dict[str, Any]:
    """The keys that --image-size changes. Completion reads an image's top half, and predicts the rest."""
    if config.get("output_activation") == "tanh":
        return {"x_w": side, "x_h": side // 2, "y_dim": config.get("x_c", 3) * side * side // 2}
    return {"x_w": side, "x_h": side}


def read_configs(options: Options) -> dict[str, Any]:
    """The model's config, with the data's on top of it."""
    config = read_preset(options.model_config, "model") | read_preset(data_config_name(options), "data")
    if options.model_class:
        config.setdefault("model", name_in_config(tk.load_class(options.model_class)))
    if options.smoke:
        config |= SMOKE | {"optim_args": {"lr": 1e-3}}
    return config


def add_configs(command: tk.Command) -> None:
    """Some keys of a config are options. Those of -o and of the user's own files count as typed."""
    defaults: dict[str, Any] = {"data": command.data_in_dataset_dir}
    if command.given.get("model_class"):
        defaults["model_config"] = "base"
    flags = Options(**defaults | command.given)
    config = read_configs(flags)
    from_configs = options_in(Options, config)
    command.preset = from_configs | {"config": without_options(overridden(config, flags.override))}
    command.preset["model_config"] = flags.model_config

    from_override = options_in(Options, overridden({}, flags.override))
    command.given = from_override | command.given
    if any(Path(name).expanduser().is_file() for name in (flags.model_config, data_config_name(flags))):
        from_configs.pop("grad_accum", None)  # a resumed run chooses its own
        command.given = from_configs | command.given


def without_options(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in (*AS_OPTIONS, *IGNORED)}


def learner_classes(options: Options, config: dict[str, Any]) -> tuple[type[nn.Module], type[MetaConfig]]:
    """The learner, and the dataclass of its config keys."""
    kind = learner_class(config, tk.load_class(options.model_class))
    return kind, tk.config_class(kind, MetaConfig)


def read_options(argv: list[str] | None) -> Options:
    command = tk.read_command(Options, argv)
    add_configs(command)
    options = tk.settle_options(Options, command, smoke={})

    # A resumed run has its stored config, unless the files are named again.
    config = options.config
    if "model_config" in command.given or "data_config" in command.given:
        config = read_configs(options)
    config = overridden(config, options.override)
    check_keys(config, learner_classes(options, config)[1])
    config["y_vocab"] = config.get("y_vocab") or config.get("tasks")
    for name in ("meta_train_classes", "meta_test_classes"):
        if getattr(options, name):
            config[name] = getattr(options, name)
    if options.image_size:
        config |= resized(config, options.image_size)

    # Which data: --data, or else what --dataset-dir holds, or else that which the config names.
    is_only_there = options.data == options.dataset_dir and not tk.was_typed(options, "data")
    if options.data_config and is_only_there and overrules_folder(config, options.data):
        options.data = ""
    if config.get("input_type") == "vector" and options.data not in ("", "sine"):
        raise tk.UserError(f"--data-config {options.data_config} generates sine waves, so it takes no --data")
    path = Path(options.data).expanduser()
    if not options.data:
        options.data = typed(Recipe, config).dataset
    elif options.data not in DATA_PRESETS and path.exists():
        options.data = str(path.absolute())  # the scorer may start elsewhere
    options.config = without_options(config)
    if options.output_dir and upstream_checkpoints(Path(options.output_dir)):
        raise tk.UserError(f"{options.output_dir} is a run of the original: give it as --init-from, with a new -l")
    return options


def fitting_split(options: Options, pool: Pool, recipe: Recipe, config: MetaConfig) -> dict[str, list[str]]:
    fault, counts = counts_that_fit(pool, config, lambda tasks: list(split_classes(pool, recipe, tasks).values()))
    if fault:
        kept = [item for item in options.override.split("|") if item.partition("=")[0].strip() not in ("", *counts)]
        override = "|".join([*kept, *(f"{name}={count}" for name, count in counts.items())])
        raise tk.UserError(f"{fault}: use -o {shlex.quote(override)}")
    return split_classes(pool, recipe, config.tasks)


def build_optimizer(model: nn.Module, recipe: Recipe) -> tuple[Optimizer, LRScheduler]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if recipe.optim == "MuonAdamW":
        optimizer = build_muon(model, trained, recipe.optim_args)
    else:
        optimizer = build_named("optim", torch.optim, Optimizer, recipe.optim, trained, recipe.optim_args)
    if not recipe.lr_sched:
        return optimizer, lr_scheduler.ConstantLR(optimizer, factor=1)
    scheduler = build_named("lr_sched", lr_scheduler, LRScheduler, recipe.lr_sched, optimizer, recipe.lr_sched_args)
    return optimizer, scheduler


def build_muon(model: nn.Module, trained: list[nn.Parameter], arguments: dict[str, Any]) -> Any:
    """Muon for the transformer layers' matrices, at five times the learning rate that AdamW has on the rest."""
    rate = arguments.get("lr")
    if not hasattr(model, "tf_layers") or arguments.keys() != {"lr"} or not isinstance(rate, float):
        raise tk.UserError("optim MuonAdamW is for the transformers, and its optim_args are lr alone")
    inner = {weight for name, weight in model.named_parameters() if "layers" in name and weight.ndim == 2}
    rest = {"params": [weight for weight in trained if weight not in inner], "lr": rate}
    matrices = {"params": [weight for weight in trained if weight in inner], "lr": 5 * rate, "orthogonal": True}
    return MuonAdamW([rest, matrices], betas=(0.9, 0.999))


def build_named(key: str, module: Any, base: type, name: str, subject: Any, arguments: dict[str, Any]) -> Any:
    """The subclass of `base` that the config's `key` names in `module`, built around `subject`."""
    kind: Any = getattr(module, name, None)
    is_subclass = isinstance(kind, type) and issubclass(kind, base) and kind is not base
    if not is_subclass or name in ("LBFGS", "ReduceLROnPlateau"):
        raise tk.UserError(f"{key} {name} is not a class of {module.__name__} whose step takes no arguments")
    arguments = {word: value if value == 0 else whole(value) for word, value in arguments.items()}
    with tk.blame(f"{key}_args", TypeError, ValueError):
        return kind(subject, **arguments)


def start_training(net: nn.Module, frozen_bn: bool) -> None:
    for module in net.modules():
        module.training = not (frozen_bn and hasattr(module, "running_mean"))


@torch.no_grad()
def evaluate(accelerator: Accelerator, net: nn.Module, stream: Stream, batches: Iterable[Tensor]) -> dict[str, float]:
    net.eval()
    rows = []
    for indices in batches:
        outcome = net(draw_episodes(stream, indices.tolist()))
        figures = [each.flatten(1).float().mean(1) for each in (outcome.loss, outcome.correct) if each is not None]
        # One row per episode, so that the repeats which fill the last batch can be dropped.
        rows.append(accelerator.gather_for_metrics(torch.stack(figures, 1)))
    means = torch.cat(rows).cpu().double().mean(0).tolist()
    scores = dict(zip(("loss/test", "acc/test"), means, strict=False))  # regression has no accuracy
    return scores | {"examples": sum(map(len, rows))}


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = read_options(argv)
    kind, config_kind = learner_classes(options, options.config)
    config = typed(config_kind, options.config)
    recipe = typed(Recipe, options.config)
    accelerator = Accelerator(**tk.accelerator_settings(options), step_scheduler_with_optimizer=False)
    options = tk.set_up_training(accelerator, options)

    # Episodes
    pool = None
    split: dict[str, list[str]] = {"train": [], "test": []}  # the classes; sine waves have none
    if config.input_type == "image":
        pool = read_pool(accelerator, tk.data_request(options), config, recipe.dataset)
        split = fitting_split(options, pool, recipe, config)
    asked = {"config": options.config}
    options.config = options.config | {"meta_train_classes": split["train"], "meta_test_classes": split["test"]}
    train_stream = Stream(config, options.seed, "meta-train", accelerator.device, pool, split["train"])
    test_stream = Stream(config, options.eval_seed, "meta-test", accelerator.device, pool, split["test"])
    eval_micro_batch = math.ceil(options.eval_batch_size / options.grad_accum)
    val_loader = tk.index_loader(accelerator, options.eval_iters * options.eval_batch_size, eval_micro_batch)
    total_steps = tk.steps_asked(options, STEPS_PER_EPOCH)

    # Model and optimiser
    first_weights = None
    if options.init_from and tk.needs_first_weights(accelerator, options):
        first_weights = read_weights(options.init_from, kind)
    model: Any = build_learner(config, first_weights, kind)
    if accelerator.device.type == "cuda" and accelerator.num_processes > 1:  # it has no CPU version
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    optimizer, scheduler = build_optimizer(model, recipe)

    # The run folder, and any checkpoint in it
    data = pool.data if pool else "sine"
    run = tk.start_run(accelerator, options, model, total_steps, STEPS_PER_EPOCH, data, asked=asked)
    run.unit = "episodes"
    run.save_model = partial(save_learner, config=config)
    net, optimizer, scheduler, val_loader = accelerator.prepare(model, optimizer, scheduler, val_loader)
    tk.resume(run, net)
    start_training(net, options.frozen_bn)
    log_rates = [parameter for name, parameter in model.named_parameters() if name.endswith("inner_log_lr")]

    # Training
    for step, micro_batches in episode_draws(run, train_stream):
        attach = False
        extras = {}
        if config.model == "ContinualTransformer":  # or a copy of it
            model.advance_features(step, tk.generator(options.seed, "features", step))
            attach = recipe.distributed_loss and step <= recipe.distributed_loss_steps
            attn_loss = recipe.attn_loss > 0 and step <= recipe.attn_loss_steps
            extras = dict(attn_loss=attn_loss, judge=config.y_len > 1 and step % options.log_every == 0)

        for drawn in micro_batches:
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                outcome = net(episodes_from(train_stream, drawn, attach), **extras)
                loss = outcome.loss.mean()
                objective = loss
                if outcome.attn_losses is not None:
                    objective = loss + recipe.attn_loss * outcome.attn_losses.sum()
                    tk.record(run, **{f"loss_attn/layer{i}": each for i, each in enumerate(outcome.attn_losses)})
                accelerator.backward(objective)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, **{"loss/train": loss})
            if outcome.correct is not None:
                tk.record(run, **{"acc/train": outcome.correct.float().mean()})
        if micro_batches:  # there are none if this step was stopped during its evaluation
            scheduler.step()
            for log_rate in log_rates:
                tk.record(run, lr_inner=log_rate.exp())

        if batches := tk.evaluation_batches(run, val_loader):
            scores = evaluate(accelerator, net, test_stream, batches)
            metric = "acc/test" if config.classifies else "loss/test"
            tk.log_and_keep_best(run, scores, metric, higher_is_better=config.classifies, prefix="")
            start_training(net, options.frozen_bn)
        tk.end_step(run, lr=float(scheduler.get_last_lr()[0]))  # logs, saves and stops, each when it is due

    tk.finish_run(run)


if __name__ == "__main__":
    main()
