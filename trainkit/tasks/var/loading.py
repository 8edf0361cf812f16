"""What the VAR scripts share: reading our model folders and the official files, and lists of scales."""

import re
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from models import var, vqvae
from models.quantiser import SCALES, VQVAEConfig
from models.var import VAR, VARConfig
from models.vqvae import VQVAE
from trainkit.errors import UserError, blame, say
from trainkit.old_runs.tasks import is_tokenizer_of, tokenizer_folders
from trainkit.run.checkpoints import drafting
from trainkit.run.state import Run
from trainkit.store.files import publish, read_json, write_json
from trainkit.store.weights import (
    config_class,
    copy_weights,
    hub_file,
    is_hub_name,
    model_fingerprint,
    model_folder,
    read_tensors,
    rebuild,
    save_model,
    without_prefixes,
)
from trainkit.tasks.var.checks import example_scales

OFFICIAL_REPOSITORY = "FoundationVision/var"
OFFICIAL_TOKENIZER = "vae_ch160v4096z32.pth"
SAMPLING = "sampling.json"  # in a model folder
TOKENIZER_FLAG = "--tokenizer-class"
SHAPES_CODES = ("encoder.", "quant_conv.", "quantize.embedding.", "quantize.quant_resi.")  # unlike the decoder
SMOKE_TOKENIZER = VQVAEConfig(
    vocab_size=64, z_channels=8, ch=16, ch_mult=(1, 2), num_res_blocks=1, patch_nums=(1, 2, 3, 4)
)
HOW_TO_GET = f"For --vae, train a tokenizer with train_vqvae.py, or get {OFFICIAL_TOKENIZER} from {OFFICIAL_REPOSITORY}"


def parse_scales(text: str) -> tuple[int, ...]:
    if text in SCALES:
        return SCALES[text]
    if re.fullmatch(r"\d{1,3}([-_]\d{1,3})*", text):
        sides = [int(side) for side in re.split("[-_]", text)]
        if sides == sorted(set(sides)) and sides[0] >= 1 and sides[-1] <= 128:
            return tuple(sides)
    raise UserError(f"--pn {text} should be 256, 512, 1024, or rising sides up to 128, such as 1_2_3_4")


def spell_scales(sides: tuple[int, ...]) -> str:
    return "_".join(map(str, sides))


def _locate(name: str) -> Path:
    """A local path, or owner/repository or owner/repository/file on the hub, or an official file's bare name."""
    if (path := Path(name).expanduser()).exists():
        return path
    if is_hub_name(name, 3):
        repository, _, file = name.rpartition("/")
        return hub_file(repository, file)
    if is_hub_name(name, 2) and not name.startswith("runs/"):
        return model_folder(name)
    if name == OFFICIAL_TOKENIZER or re.fullmatch(r"var_d\d+\.pth", name):
        return hub_file(OFFICIAL_REPOSITORY, name)
    raise UserError(f"{name} does not exist")


def _local(name: str | None) -> Path:
    """Where a model folder's settings would lie. An official file is not downloaded for this."""
    if name and is_hub_name(name, 2):
        with suppress(UserError):  # its loader says what is wrong
            return _locate(name)
    return Path(name or "").expanduser()


def locate_tokenizer(name: str) -> Path:
    """A model folder, or a file."""
    path = _locate(name)
    return model_folder(path) if path.is_dir() else path


def _official_state(path: Path, part: str) -> dict[str, Any]:
    """A flat state dict, or that `part` of one of upstream's training checkpoints."""
    content = read_tensors(path)
    if isinstance(content.get("trainer"), dict):
        return without_prefixes(content["trainer"].get(part, {}))
    return content


def load_vqvae(
    name: str,
    scales: tuple[int, ...] | None = None,
    retraining: bool = False,
    kind: type[VQVAE] = VQVAE,
    flag: str = "--model-class",
) -> VQVAE:
    """From a run of train_vqvae.py or train_var.py, or an official file. On the CPU, in eval mode.

    An official file serves any `scales`. One of ours serves those it was trained for, unless it is `retraining`.
    `kind` is the class to build, which must be the network that was saved, and `flag` is that which names it.
    """
    try:
        path = _locate(name)
        folder = model_folder(path) if path.is_dir() else None
    except UserError as error:
        raise UserError(f"no tokenizer: {error}. {HOW_TO_GET}") from error
    if folder:
        if (folder / "tokenizer").is_dir():
            folder /= "tokenizer"
        model = rebuild(folder, kind, config_class(kind, VQVAEConfig), flag)
        config = model.config
        state = model.state_dict()
        if scales not in (None, config.patch_nums) and not retraining:
            theirs = spell_scales(config.patch_nums)
            raise UserError(f"{name} was trained for the scales {theirs}: use those, or run train_vqvae.py with --pn")
    else:
        state = _official_state(path, "vae_local")
        if not {"encoder.conv_in.weight", "quantize.embedding.weight"} <= state.keys():
            raise UserError(f"{name} does not hold a VQVAE. {HOW_TO_GET}")
        config = config_class(kind, VQVAEConfig)(**asdict(vqvae.infer_config(state)))
    with blame(f"{name} does not fit its settings or the scales asked for", RuntimeError):
        model = kind(replace(config, patch_nums=scales or config.patch_nums))
        usage = state.get("quantize.ema_vocab_hit_SV")
        if usage is None or usage.shape != model.quantize.ema_vocab_hit_SV.shape:  # it has a row for each scale
            state["quantize.ema_vocab_hit_SV"] = model.quantize.ema_vocab_hit_SV
        model.load_state_dict(state)
    return model.eval()


def load_var(name: str, kind: type[VAR] = VAR) -> VAR:
    """From a run of train_var.py, or an official file. On the CPU, in eval mode. `kind` is the class to build."""
    config_kind = config_class(kind, VARConfig)
    path = _locate(name)
    if path.is_dir():
        return rebuild(model_folder(path), kind, config_kind)
    state = _official_state(path, "var_wo_ddp")
    if "pos_1LC" not in state:
        raise UserError(
            f"{name} does not hold a VAR transformer: give var_d16.pth, ar-ckpt-last.pth or one of our runs"
        )
    with blame(f"{name} is not a whole VAR transformer", KeyError, RuntimeError):
        config = config_kind(**asdict(var.infer_config(state)))
        with init_empty_weights(include_buffers=False):  # two billion random weights would take a minute
            model = kind(config)
        model.load_state_dict(state, assign=True)
    return model.float().eval()


def is_training_checkpoint(name: str | None) -> bool:
    """Of upstream's trainer, as opposed to a released file or a run of ours."""
    return bool(name and _locate(name).is_file() and "trainer" in read_tensors(_locate(name)))


def start_from(source: VAR, model: VAR) -> str:
    """Copy a transformer's weights, with new class embeddings if the classes differ. Returns its fingerprint."""
    for name in ("depth", "groups", "shared_aln", "attn_l2_norm", "patch_nums", "vocab_size", "z_channels"):
        theirs, ours = getattr(source.config, name), getattr(model.config, name)
        if theirs != ours:
            fix = "match its --depth, --groups, --saln, --anorm, --pn and --vae"
            raise UserError(f"--init-from has {name} {theirs}, and this run {ours}: {fix}")
    same_names = source.config.classes in ((), model.config.classes)  # an official file has no names
    same_count = source.config.num_classes == model.config.num_classes
    copy_weights(source, model, fresh=() if same_names and same_count else ("class_emb.",))
    model.class_emb.weight.data[-1] = source.class_emb.weight.data[-1]  # "no class" means what it did
    return model_fingerprint(source)


def find_tokenizer(
    vae: str | None, transformer: str | None, scales: tuple[int, ...] | None, smoke: bool, kind: type[VQVAE] = VQVAE
) -> VQVAE:
    """The frozen tokenizer: `vae`, or else the one stored with `transformer`, or else the official one."""
    if not vae and transformer and (_locate(transformer).is_dir() or is_training_checkpoint(transformer)):
        vae = transformer
    if vae or not smoke:
        return load_vqvae(vae or OFFICIAL_TOKENIZER, scales, kind=kind, flag=TOKENIZER_FLAG).requires_grad_(False)
    say("note: --smoke without --vae uses an untrained tokenizer, so its pictures are noise")
    config = config_class(kind, VQVAEConfig)(**asdict(SMOKE_TOKENIZER))
    model = kind(replace(config, patch_nums=scales or config.patch_nums))
    torch.nn.init.normal_(model.quantize.embedding.weight, std=0.2)  # about the size of untrained features
    return model.eval().requires_grad_(False)


def check_codes(tokenizer: VQVAE, transformer: str) -> None:
    """Stop unless a tokenizer has the codes that a transformer was trained on. Its decoder may have been tuned."""
    path = _locate(transformer)
    if path.is_dir():
        own = read_tensors(model_folder(path) / "tokenizer" / "model.safetensors")
    elif is_training_checkpoint(transformer):
        own = _official_state(path, "vae_local")
    else:
        return  # a released file does not hold its tokenizer

    given = tokenizer.state_dict()
    for name in sorted(name for name in own.keys() | given.keys() if name.startswith(SHAPES_CODES)):
        fits = name in own and name in given and own[name].shape == given[name].shape
        if not (fits and torch.allclose(own[name].float(), given[name], rtol=1e-3, atol=1e-6)):  # as fp16 rounds
            raise UserError(
                f"--vae has other codes than the model learned, as its {name} differs, so the samples would be wrong.\n"
                f"Leave --vae out, or train the model on these codes: train_var.py --init-from {transformer} with that "
                "--vae."
            )


def light_tokenizer_side(name: str | None) -> int | None:
    """The image size of a light tokenizer, or of the one in a VAR's folder. None for any other."""
    path = _local(name)
    for folder in (path / "model" / "tokenizer", path / "tokenizer", path / "model", path) if name else ():
        if (folder / "config.json").is_file():
            settings = read_json(folder / "config.json")
            if not settings.get("light"):
                return None
            return VQVAEConfig(ch_mult=settings["ch_mult"], patch_nums=settings["patch_nums"]).image_size
    return None


def stored_groups(name: str) -> int:
    """Official weights have one."""
    paths = [_local(name) / place / "config.json" for place in ("model", ".")]
    return next((read_json(path).get("groups", 1) for path in paths if path.is_file()), 1)


def stored_sampling(name: str | None) -> dict[str, Any]:
    """The sampling settings that a model keeps. Official weights have none, and so keep upstream's."""
    paths = [_local(name) / place / SAMPLING for place in ("model", ".")]
    return next((read_json(path) for path in paths if name and path.is_file()), {})


def own_tokenizer(run: Path, kind: type[VQVAE] = VQVAE) -> VQVAE | None:
    """The copy that a run keeps."""
    for folder in tokenizer_folders(run):
        with suppress(UserError):
            tokenizer = rebuild(folder, kind, config_class(kind, VQVAEConfig), TOKENIZER_FLAG).requires_grad_(False)
            if is_tokenizer_of(run, tokenizer):
                say(f"note: the run goes on with its own copy of the tokenizer, {folder}")
                return tokenizer
    return None


def keep_tokenizer(run: Run, tokenizer: VQVAE) -> None:
    """In the run folder, so that a resume needs nothing else, and beside each model that the run saves."""
    run.save_model = partial(save_var, tokenizer=tokenizer)
    if run.accelerator.is_main_process and not (run.folder / "tokenizer").exists():
        with drafting(run, "tokenizer") as draft:
            save_model(tokenizer, draft)
            publish(draft, run.folder / "tokenizer")


def save_var(model: VAR, folder: Path, tokenizer: VQVAE, sampling: dict[str, Any] | None = None) -> None:
    """With its tokenizer, without which the weights mean nothing."""
    save_model(model, folder, example_scales)
    save_model(tokenizer, folder / "tokenizer")

    if sampling is None and tokenizer.config.light:  # docs/scoring.md has the measurement
        sampling = dict(cfg=[4.0 if model.config.groups == 1 else 2.0], top_p=0.7)
    if sampling:
        write_json(folder / SAMPLING, sampling)
