"""What the tokenizer's and VAR's scripts share."""

from trainkit.old_runs.tasks import is_tokenizer_of
from trainkit.tasks.var.checks import check_sampling
from trainkit.tasks.var.generating import BATCH, generate, parse_labels, tokens_to_keep
from trainkit.tasks.var.loading import (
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
from trainkit.tasks.var.loss_networks import (
    LEAST_RESNET_SIDE,
    RESNET,
    load_first_stage,
    load_perceptual_loss,
    load_stages,
)
from trainkit.tasks.var.token_cache import TokenBatch, cached_tokens
from trainkit.tasks.var.tokenizer_scores import scale_by_scale, score_tokenizer
from trainkit.tasks.var.tuning import SOURCE, keep_source, sampled_latents, var_and_tokenizer, with_data_of_model

__all__ = ["BATCH", "LEAST_RESNET_SIDE", "RESNET", "SOURCE", "TokenBatch", "cached_tokens", "check_codes"]
__all__ += ["check_sampling", "find_tokenizer", "generate", "is_tokenizer_of", "is_training_checkpoint", "keep_source"]
__all__ += ["keep_tokenizer", "light_tokenizer_side", "load_first_stage", "load_perceptual_loss", "load_stages"]
__all__ += ["load_var", "load_vqvae", "own_tokenizer", "parse_labels", "parse_scales", "sampled_latents"]
__all__ += ["scale_by_scale", "score_tokenizer", "spell_scales", "start_from", "stored_groups", "stored_sampling"]
__all__ += ["tokens_to_keep", "var_and_tokenizer", "with_data_of_model"]
