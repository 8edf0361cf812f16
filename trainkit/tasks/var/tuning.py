"""What tuning a VAR's decoder starts from: the frozen model, the data of its run, and its own samples."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn
from tqdm import tqdm

from models.var import VAR, VARConfig
from models.var_sampling import Sampling, sample
from models.vqvae import VQVAE
from trainkit.errors import UserError, say
from trainkit.launch.options import was_typed, with_preset, with_values
from trainkit.old_runs.runs import read_run_json
from trainkit.run.checkpoints import drafting
from trainkit.run.find import resumed_run
from trainkit.run.records import run_of
from trainkit.run.state import Run
from trainkit.run.stored import stored_values
from trainkit.seeds import generator
from trainkit.store.files import publish
from trainkit.store.weights import config_class, model_folder
from trainkit.tasks.var.loading import SMOKE_TOKENIZER, find_tokenizer, load_var, save_var

SOURCE = "source"  # in a run folder: the model that it began with
CHUNK_PIXELS = 2**17  # of the samples that are generated at once


def with_data_of_model(options: Any) -> Any:
    """The options with the data of the run that trained --model, read as it was then, unless --data is given."""
    from trainkit.data.evaluation import as_read_before  # pandas is slow to import

    if resumed_run(options) or not options.init_from:
        return options
    path = Path(options.init_from).expanduser()
    run = run_of(model_folder(path)) if path.is_dir() else None
    if run is None and not (was_typed(options, "data") or options.smoke):
        raise UserError(f"{path} is away from its run, which knows its data: give the run, or --data")
    if run is None:
        return options
    stored = stored_values(type(options), read_run_json(run))
    if not was_typed(options, "data"):
        options = with_values(options, {"data": stored["data"]})
        options = with_preset(options, {"dataset_dir": stored["dataset_dir"]})
    return with_preset(options, as_read_before(options, stored))


def var_and_tokenizer(
    name: str | None, vae: str | None, smoke: bool, kind: type[VAR] = VAR, tokenizer_kind: type[VQVAE] = VQVAE
) -> tuple[VAR, VQVAE]:
    """Those that --model and --vae name. --smoke alone gets tiny untrained ones."""
    if name:
        model = load_var(name, kind)
    elif smoke:
        say("note: --smoke without --model uses an untrained model")
        sizes = {each: getattr(SMOKE_TOKENIZER, each) for each in ("patch_nums", "vocab_size", "z_channels")}
        model = kind(config_class(kind, VARConfig)(10, depth=2, embed_dim=128, num_heads=2, **sizes))
    else:
        raise UserError("give --model: a run of train_var.py, var_d16.pth or ar-ckpt-last.pth")

    tokenizer = find_tokenizer(vae, name, model.config.patch_nums, smoke, tokenizer_kind)
    needed = model.config.vocab_size, model.config.z_channels
    found = tokenizer.config.vocab_size, tokenizer.config.z_channels
    if needed != found:
        raise UserError(f"the model needs a codebook of {needed}, and the tokenizer has {found}: give its --vae")
    return model.eval().requires_grad_(False), tokenizer


def keep_source(run: Run, model: VAR, tokenizer: VQVAE, settings: Sampling) -> None:
    """Keep the frozen model in the run folder, so that a resume needs nothing else. A saved decoder joins it."""

    def save(decoder: nn.Module, folder: Path) -> None:
        tuned = deepcopy(tokenizer)
        tuned.decoder.load_state_dict(decoder.state_dict())
        save_var(model, folder, tuned, dict(cfg=[settings.cfg], top_p=settings.top_p))

    run.save_model = save
    if run.accelerator.is_main_process and not (run.folder / SOURCE).exists():
        with drafting(run, SOURCE) as draft:
            save_var(model, draft, tokenizer)
            publish(draft, run.folder / SOURCE)


def sampled_latents(
    accelerator: Accelerator, model: VAR, tokenizer: VQVAE, count: int, settings: Sampling, seed: int
) -> Tensor:
    """(count, z, p, p), of each class in turn. The batches do not depend on the processes, and it waits for all."""
    chunks = list(enumerate(torch.arange(count).split(max(8, CHUNK_PIXELS // tokenizer.config.image_size**2))))
    own = []
    hidden = not accelerator.is_main_process or None
    for place, numbers in tqdm(
        chunks[accelerator.process_index :: accelerator.num_processes], "sampling", leave=False, disable=hidden
    ):
        streams = [generator(seed, "pool", number) for number in numbers.tolist()]
        labels = numbers.to(accelerator.device) % model.config.num_classes
        with accelerator.autocast():
            own.append((place, sample(model, tokenizer.quantize, labels, streams, settings)[1].cpu()))
    parts = dict(gather_object(own))
    return torch.cat([parts[place] for place in sorted(parts)]).to(accelerator.device)
