#!/usr/bin/env python
"""Train VAR (Tian et al. 2024), which generates an image scale by scale, on the tokens of a frozen VQVAE.

    python scripts/train_var.py --smoke
    python scripts/train_var.py --data cifar10 --vae runs/TOKENIZER
    accelerate launch --config_file accelerate_configs/8gpu.yaml scripts/train_var.py \\
        --data_path imagenet --depth=16 --bs=768 --ep=200 --fp16=1 --alng=1e-3 --wpe=0.1

The options keep the names and defaults of FoundationVision/VAR. The loss starts at ln(codes), 8.32 with the official
tokenizer, and the same command resumes a stopped run. docs/var.md has results.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate import Accelerator, GradScalerKwargs
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn

import trainkit as tk
from models.muon import MuonAdamW
from models.var import VAR, VARConfig
from models.var_groups import Groups
from models.var_recipe import Schedule, code_usage, image_metrics, objective, parameter_groups, token_losses
from models.var_sampling import Sampling, sample
from models.vqvae import VQVAE
from trainkit import common, option
from trainkit.tasks.var import (
    TokenBatch,
    cached_tokens,
    check_sampling,
    find_tokenizer,
    is_tokenizer_of,
    keep_tokenizer,
    light_tokenizer_side,
    load_var,
    own_tokenizer,
    parse_scales,
    spell_scales,
    start_from,
    stored_groups,
)

PRECISIONS = {0: "no", 1: "fp16", 2: "bf16"}
COMPILE_MODES = {1: "reduce-overhead", 2: "max-autotune", 3: "default"}
MAX_LOSS_SCALE = 2.0**15


@dataclass
class Options(tk.TrainOptions):
    recipe: Literal["official", "small", "small-gpu"] = option(
        "official", "a light tokenizer implies small; small-gpu is a larger one of that kind"
    )
    smoke: bool = common("smoke", False, "--local_debug")
    batch_size: int = common("batch_size", 768, "--bs")
    grad_accum: int = common("grad_accum", 1, "--ac")
    epochs: float = common("epochs", 250.0, "--ep")
    exp_name: str = option("text", "a name for the log; another name gets another default folder")
    init_from: str | None = option(None, "a run, var_d16.pth or ar-ckpt-last.pth to fine-tune")
    # The tokens
    vae: str | None = option(None, "a train_vqvae.py run or a .pth; by default the official", "--tokenizer", first=True)
    tokenizer_class: str | None = tk.class_option("the network that --vae was trained with, if that is your own")
    pn: str | None = option(None, "scales, as 1_2_3_4 or 256, 512 or 1024; by default the tokenizer's", "--patch-nums")
    patch_size: int | None = option(None, "checked against the tokenizer's stride", free=True)
    mid_reso: float = option(1.125, "resize to this many times the side, then crop at random", low=1, high=4)
    hflip: bool = option(False, "mirror half of the training images")
    shift: int = option(0, "pixels by which a training image may shift, with reflected borders", low=0)
    cache_crops: int = option(0, "encode this many crops of each image once; 0 encodes in every step", low=0, high=256)
    token_cache: str | None = option(None, "where those tokens go; implies --cache-crops 1 or more", free=True)
    # The model
    model_class: str | None = tk.class_option("a transformer of your own, in place of VAR")
    depth: int = option(16, "blocks and heads; the width is 64 times this", low=1, high=128)
    groups: Literal[1, 4] = option(
        1, "passes that sample a scale; by default 4 in the small recipes, or that of --init-from"
    )
    saln: bool = option(False, "share one AdaLN layer between the blocks")
    anorm: bool = option(True, "L2-normalised attention")
    ini: float = option(-1.0, "deviation of the initial weights; below 0 it is 1 / sqrt(3 x width)")
    hd: float = option(0.02, "factor on the initial head; below 0 there is none")
    aln: float = option(0.5, "factor on the initial AdaLN scales and shifts")
    alng: float = option(1e-5, "factor on the initial AdaLN gates")
    drop_path: float | None = option(None, "drop-path rate of the last block; by default depth / 240", low=0, high=0.99)
    cond_drop: float = option(0.1, "share of labels hidden in training, which guidance needs", low=0, high=1)
    # The optimiser
    opt: Literal["adam", "adamw"] = option("adamw", "both mean AdamW", free=True)
    optimizer: Literal["adamw", "muon"] = option("adamw", "muon trains the blocks' matrices, and has other defaults")
    muon_lr: float = option(0.02, "Muon's peak learning rate; --tlr is then that of the other parameters", above=0)
    tblr: float = option(1e-4, "peak learning rate per 256 images of the batch", above=0)
    tlr: float | None = option(None, "the peak learning rate itself; wins over --tblr", above=0)
    twd: float = option(0.05, "first weight decay", low=0)
    twde: float = option(0.0, "last weight decay; 0 means --twd", low=0)
    tclip: float = option(2.0, "largest gradient norm; 0 or less is no limit")
    ls: float = option(0.0, "label smoothing", low=0, high=1)
    sche: str = option("lin0", "the learning rate after warm-up: cos, exp, lin, lin0, lin00, or as lin0.3 or hold0.4")
    wp: float = option(0.0, "warm-up epochs; 0 means a fiftieth of the run", low=0)
    wp0: float = option(0.005, "first learning rate, as a share of the peak", low=0)
    wpe: float = option(0.01, "last learning rate, as a share of the peak", low=0)
    pg: float = option(0.0, "share of the run over which finer scales are added; sets --sche lin<pg>", low=0, high=1)
    pg0: int = option(4, "the finest scale at the start of that, counting from 0", low=0)
    pgwp: float = option(0.0, "epochs over which a new scale fades in; 0 means 1/300 of the run", low=0)
    # Speed and logging
    fp16: Literal[0, 1, 2] | None = option(None, "0, 1 or 2 for --mixed-precision no, fp16 or bf16")
    tf32: bool = option(True, "TF32 for a GPU's matrix products and convolutions", free=True)
    fuse: bool = option(True, "fused attention kernels", free=True)
    afuse: bool = option(True, "fused AdamW kernel")
    tfast: Literal[0, 1, 2, 3] = option(0, "compile: 1 reduce-overhead, 2 max-autotune, 3 default", free=True)
    vfast: Literal[0, 1, 2, 3] = option(0, "the same for the tokenizer's encoder", free=True)
    activation_checkpointing: bool = option(False, "recompute each block in backward, to save memory", free=True)
    samples: int = option(16, "images to generate at each evaluation", low=0, high=1024, free=True)


SMOKE = dict(data="digits", depth=2, batch_size=64, epochs=3, tblr=1e-2, alng=0.1, mid_reso=1.0, eval_every=None)
SMALL = dict(depth=2, groups=4, optimizer="muon", mid_reso=1.0, shift=2)
SMALL |= dict(batch_size=16, max_steps=4400, eval_every=4400)
SMALL_GPU = SMALL | dict(depth=8, hflip=True, drop_path=0.1, twd=0.05, muon_lr=0.01)
SMALL_GPU |= dict(batch_size=128, max_steps=30_000, eval_every=2000)
RECIPES: dict[str, dict] = {"official": {}, "small": SMALL, "small-gpu": SMALL_GPU}
MUON = dict(sche="hold0.4", alng=1.0, twd=0.0)
MUON_ADAMW_RATE = 3e-3  # of the other parameters at depth 2. It falls as the root of the width


def read_options(argv: list[str] | None) -> Options:
    command = tk.read_command(Options, argv)
    if command.given.get("token_cache"):
        command.preset["cache_crops"] = 1  # so that this is not taken for the run without a cache
    options = tk.settle_options(Options, command, SMOKE, RECIPES)

    # A light tokenizer brings the small recipe.
    side = light_tokenizer_side(options.vae or options.init_from)
    if side and not (options.smoke or tk.was_typed(options, "recipe")):
        shift = 0 if options.cache_crops else max(1, side // 16)
        options = tk.with_preset(options, SMALL | dict(recipe="small", shift=shift))
    has_data = options.smoke or tk.was_typed(options, "data") or options.dataset_dir or tk.resumed_run(options)
    if options.recipe == "official" and not (has_data or options.fork):
        raise tk.UserError("the official recipe needs --data: a folder such as ImageNet's, or a name such as cifar10")
    # Weights that are trained already keep their groups, and take smaller steps.
    if options.init_from:
        options = tk.with_preset(options, dict(groups=stored_groups(options.init_from), muon_lr=0.002))

    if options.optimizer == "muon":
        options = with_muon_defaults(options)
    elif tk.was_typed(options, "muon_lr"):
        raise tk.UserError("--muon-lr needs --optimizer muon")

    # --tlr wins over --tblr, and a fork inherits its parent's.
    if tk.was_typed(options, "tblr") and not tk.was_typed(options, "tlr"):
        options.tlr = None
    forks_with_tblr = options.fork and "tblr" in command.given and "tlr" not in command.given
    if forks_with_tblr and options.tlr:
        raise tk.UserError(f"the run was given --tlr {options.tlr:g}, which wins over --tblr: give the fork a --tlr")
    return options


def with_muon_defaults(options: Options) -> Options:
    if not options.afuse:
        raise tk.UserError("--optimizer muon always uses the fused kernel: leave --afuse out")
    recipe = RECIPES[options.recipe]
    defaults = {name: recipe.get(name, value) for name, value in MUON.items()}
    if not tk.was_typed(options, "tblr"):
        defaults["tlr"] = MUON_ADAMW_RATE * (2 / options.depth) ** 0.5
    return tk.with_preset(options, defaults)


def build_accelerator(options: Options) -> Accelerator:
    if options.fp16 is not None:
        if options.mixed_precision not in (None, PRECISIONS[options.fp16]):
            raise tk.UserError(f"--fp16 {options.fp16} contradicts --mixed-precision {options.mixed_precision}")
        options.mixed_precision = PRECISIONS[options.fp16]  # type: ignore[assignment]
    if options.token_cache is not None:
        options.cache_crops = max(1, options.cache_crops)
    if options.cache_crops and options.shift:
        raise tk.UserError("cached tokens cannot be shifted: give --shift 0, or leave the token cache out")
    scaling = GradScalerKwargs(init_scale=2.0**11, growth_interval=1000)
    settings = tk.accelerator_settings(options, scaling, sharding=True)
    if options.tfast:
        settings["dynamo_plugin"] = TorchDynamoPlugin(
            backend="inductor", mode=tk.compile_mode(COMPILE_MODES[options.tfast], options)
        )
    for kernel in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(options.fuse)
    return Accelerator(**settings)


def build_tokenizer(options: Options) -> VQVAE:
    wanted = parse_scales(options.pn) if options.pn else None
    resumed = tk.resumed_run(options)
    kind = tk.load_class(options.tokenizer_class, VQVAE)
    vae = own_tokenizer(resumed, kind) if resumed else None
    if vae is None:
        vae = find_tokenizer(options.vae, options.init_from, wanted, options.smoke, kind)
    if resumed and not is_tokenizer_of(resumed, vae):
        raise tk.UserError(f"{resumed} was trained with another tokenizer: give that as --vae, or a new --output-dir")
    config = vae.config
    scales = spell_scales(config.patch_nums)
    if options.patch_size not in (None, config.stride):
        raise tk.UserError(f"--patch-size is {options.patch_size}, and the tokenizer's stride is {config.stride}")
    if options.image_size not in (None, config.image_size):
        raise tk.UserError(
            f"the scales {scales} at stride {config.stride} make {config.image_size} pixels, not --image-size "
            f"{options.image_size}: change --pn, or train a tokenizer for that size with train_vqvae.py"
        )
    if options.pg and options.pg0 >= len(config.patch_nums):
        raise tk.UserError(f"--pg0 {options.pg0} is past the last of the scales {scales}, which count from 0")
    if options.shift >= config.image_size:
        raise tk.UserError(f"--shift {options.shift} should be less than the images' side, {config.image_size}")
    if options.vfast:
        vae.encoder.compile(mode=tk.compile_mode(COMPILE_MODES[options.vfast], options))
    return vae


def build_model(options: Options, vae: VQVAE, classes: tuple[str, ...]) -> VAR:
    drop_path = options.drop_path
    if drop_path is None:
        drop_path = options.depth / 240  # upstream's rule: 0.1 at depth 24
    kind = tk.load_class(options.model_class, VAR)
    config = tk.config_class(kind, VARConfig)(
        num_classes=len(classes),
        classes=classes,
        depth=options.depth,
        embed_dim=64 * options.depth,
        num_heads=options.depth,
        shared_aln=options.saln,
        attn_l2_norm=options.anorm,
        drop_path_rate=drop_path,
        patch_nums=vae.config.patch_nums,
        vocab_size=vae.config.vocab_size,
        z_channels=vae.config.z_channels,
        groups=options.groups,
    )
    model = kind(config)
    model.initialise(options.ini, options.hd, options.aln, options.alng)
    return model


def build_optimizer(options: Options, model: VAR) -> torch.optim.Optimizer:
    if options.optimizer == "muon":
        return MuonAdamW(parameter_groups(model, muon=True), betas=(0.9, 0.95))
    return torch.optim.AdamW(parameter_groups(model), betas=(0.9, 0.95), fused=options.afuse or None)


def build_schedule(options: Options, total_steps: int, steps_per_epoch: int) -> Schedule:
    warmup = options.wp * steps_per_epoch or total_steps / 50
    tk.check_warm_up("--wp", warmup, total_steps)
    ramp = options.pgwp * steps_per_epoch or total_steps / 300
    kind = f"lin{options.pg:g}" if options.pg else options.sche
    with tk.blame("--sche"):
        return Schedule(
            steps=total_steps,
            warmup=warmup,
            kind=kind,
            first=options.wp0,
            last=options.wpe,
            progressive=options.pg,
            first_stage=options.pg0,
            ramp=ramp,
        )


def choose_sets(accelerator: Accelerator, options: Options, data: tk.ImageData, vae: VQVAE) -> tuple[Any, Any]:
    """What to train and evaluate on: images, or their cached tokens."""
    if not options.cache_crops:
        return data.train, data.val
    return cached_tokens(
        accelerator,
        data,
        vae,
        root=options.token_cache,
        crops=options.cache_crops,
        flip=options.hflip,
        workers=options.workers,
        max_bad_share=options.max_bad_share,
    )


@torch.no_grad()
def tokenise(
    vae: VQVAE, groups: Groups, batch: tk.Batch | TokenBatch, flip: bool = False, shift: int = 0
) -> tuple[Tensor, Tensor]:
    """The targets, and the teacher-forcing input. A shifted image's border is a reflection."""
    if isinstance(batch, TokenBatch):
        tokens = batch.tokens
    else:
        images = tk.crop_and_flip(batch.images, batch.noise, padding=shift, flip=flip, speedrun=shift > 0)
        tokens = vae.encode(images).tokens
    return tokens, groups.teacher_input(vae.quantize, tokens)


@torch.no_grad()
def evaluate(
    accelerator: Accelerator, net: nn.Module, vae: VQVAE, groups: Groups, batches: Iterable[Any]
) -> dict[str, float]:
    net.eval()
    rows = []
    counts = torch.zeros(vae.config.vocab_size, dtype=torch.long)
    for batch in batches:
        tokens, inputs = tokenise(vae, groups, batch)
        logits = net(batch.labels, inputs)
        predictions = logits.argmax(-1)
        losses, _ = token_losses(logits, tokens)
        figures = image_metrics(losses, predictions == tokens, vae.quantize.lengths)
        # One row per image, so that the repeats which fill the last batch can be dropped.
        row = torch.stack(list(figures.values()), 1)
        row, predictions = accelerator.gather_for_metrics((row, predictions))
        rows.append(row.cpu())
        counts += predictions.cpu().flatten().bincount(minlength=len(counts))
    net.train()
    means = torch.cat(rows).double().mean(0).tolist()
    scores = {f"v{name}": mean for name, mean in zip(figures, means, strict=True)}
    return scores | {"code_usage": code_usage(counts), "examples": sum(map(len, rows))}


def draw_samples(accelerator: Accelerator, options: Options, model: VAR, vae: VQVAE) -> Tensor:
    streams = [tk.generator(options.seed, "sample", index) for index in range(options.samples)]
    labels = torch.arange(options.samples, device=accelerator.device) % model.config.num_classes
    with accelerator.autocast():
        check_sampling(model, vae.quantize)  # an edit can break the key-value cache
        _, f_hat = sample(model, vae.quantize, labels, streams, Sampling(top_k=900, top_p=0.96))
    return vae.paint(f_hat)


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = read_options(argv)
    accelerator = build_accelerator(options)
    options = tk.set_up_training(accelerator, options)

    # The tokenizer, the data and the schedule
    vae = build_tokenizer(options).to(accelerator.device)
    zoom = options.mid_reso if options.mid_reso > 1 else None
    data = tk.load_splits(accelerator, options, vae.config.image_size, crop_zoom=zoom, labels_if_any=True)
    total_steps, steps_per_epoch = tk.run_length(options, len(data.train))
    schedule = build_schedule(options, total_steps, steps_per_epoch)
    peak_rate = options.tlr or options.tblr * options.batch_size / 256

    # Model and optimiser
    with tk.building(accelerator):
        model = build_model(options, vae, data.classes or ("unlabelled",))
    sources = {"vae": tk.model_fingerprint(vae)}
    if options.init_from and tk.needs_first_weights(accelerator, options):
        sources["init_from"] = start_from(load_var(options.init_from, type(model)), model)
    tk.shard(accelerator, model, blocks=model.blocks)
    model.recompute = options.activation_checkpointing
    lengths = model.lengths
    no_class = model.config.num_classes
    optimizer = build_optimizer(options, model)

    # The run folder, and any checkpoint in it
    run = tk.start_run(
        accelerator, options, model, total_steps, steps_per_epoch, data, flip=options.hflip, sources=sources
    )
    keep_tokenizer(run, vae)
    train_set, val_set = choose_sets(accelerator, options, data, vae)
    val_loader = tk.eval_loader(accelerator, val_set, options.batch_size // options.grad_accum, options.workers)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)

    # Training
    for step, micro_batches in tk.train_batches(run, train_set):
        lr = peak_rate * schedule.rate_ratio(step - 1)
        decay = schedule.weight_decay(step - 1, options.twd, options.twde or options.twd)
        for group in optimizer.param_groups:
            group["lr"] = lr
            if group["name"] == "matrices":  # Muon's group follows the same schedule from its own peak
                group["lr"] = lr * options.muon_lr / peak_rate
            group["weight_decay"] = 0.0 if group["name"] == "undecayed" else decay

        # Progressive training sees only the scales up to `stage`, and fades the newest in.
        stage = schedule.stage(step - 1, len(lengths))
        newest_weight = schedule.newest_weight(step - 1, len(lengths))
        end = sum(lengths[: stage + 1])

        for batch in micro_batches:
            tokens, inputs = tokenise(vae, model.groups, batch, options.hflip, options.shift)
            tokens = tokens[:, :end]  # (batch, tokens)
            inputs = inputs[:, : end - lengths[0]]  # the first scale's input is the class
            hidden = batch.noise[:, tk.Noise.DROP_LABEL] < options.cond_drop  # for classifier-free guidance
            labels = batch.labels.masked_fill(hidden, no_class)
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                logits = net(labels, inputs)
                plain, smoothed = token_losses(logits, tokens, options.ls)
                loss = objective(smoothed, lengths, stage, newest_weight)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    limit = options.tclip if options.tclip > 0 else math.inf
                    norm = accelerator.clip_grad_norm_(net.parameters(), limit)
                    tk.record(run, grad_norm=norm.nan_to_num(0, 0))  # an fp16 overflow is the scaler's to handle
                optimizer.step()
                optimizer.zero_grad()
            figures = image_metrics(plain, logits.argmax(-1) == tokens, lengths)
            tk.record(run, loss=loss, **{name: values.mean() for name, values in figures.items()})
        # The scale doubles once in 1,000 steps at most. Scaling a 1 reads it without waiting for the device.
        if accelerator.scaler and step % 50 == 0:
            scale = accelerator.scaler.scale(torch.ones((), device=accelerator.device))
            accelerator.scaler.update(scale.clamp(max=MAX_LOSS_SCALE))

        if batches := tk.evaluation_batches(run, val_loader):
            scores = evaluate(accelerator, net, vae, model.groups, batches)
            tk.log_and_keep_best(run, scores, "vL_tail", higher_is_better=False, prefix="")
            if options.samples:  # on every process, as a sharded model needs them all
                names = [model.config.classes[index % no_class] for index in range(options.samples)]
                tk.log_picture(run, "samples", draw_samples(accelerator, options, model, vae), labels=names)
        tk.end_step(run, lr=lr, wd=decay, stage=stage, epoch=step / steps_per_epoch)  # logs, saves and stops when due

    tk.finish_run(run)


if __name__ == "__main__":
    main()
