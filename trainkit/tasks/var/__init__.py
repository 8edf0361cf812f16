"""What the tokenizer's and VAR's scripts share."""

from trainkit.old_runs.tasks import is_tokenizer_of
from trainkit.tasks.var.checks import check_sampling
from trainkit.tasks.var.loading import (
    SMOKE_TOKENIZER,
    check_codes,
    find_tokenizer,
    is_training_checkpoint,
    keep_tokenizer,
    light_tokenizer_side,
    load_var,
    load_vqvae,
    own_tokenizer,
    parse_scales,
    spell_scales,
    start_from,
    stored_groups,
    stored_sampling,
)
from trainkit.tasks.var.loss_networks import LEAST_RESNET_SIDE, RESNET, load_first_stage, load_perceptual_loss
from trainkit.tasks.var.token_cache import TokenBatch, cached_tokens
from trainkit.tasks.var.tokenizer_scores import scale_by_scale, score_tokenizer

__all__ = ["LEAST_RESNET_SIDE", "RESNET", "SMOKE_TOKENIZER", "TokenBatch", "cached_tokens", "find_tokenizer"]
__all__ += ["is_tokenizer_of", "is_training_checkpoint", "keep_tokenizer", "light_tokenizer_side", "load_first_stage"]
__all__ += ["load_perceptual_loss", "load_var", "load_vqvae", "own_tokenizer", "parse_scales", "scale_by_scale"]
__all__ += ["score_tokenizer", "spell_scales", "start_from", "stored_groups", "stored_sampling"]
__all__ += ["check_codes", "check_sampling"]
