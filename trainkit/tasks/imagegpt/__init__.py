"""What the ImageGPT scripts share."""

from trainkit.tasks.imagegpt.checkpoint_format import load_imagegpt, model_to_use, save_imagegpt
from trainkit.tasks.imagegpt.checks import check_sampling
from trainkit.tasks.imagegpt.generating import check_can_sample, generate, rows_to_show
from trainkit.tasks.imagegpt.palette import check_palette, fit_palette, read_palette, replace_palette

__all__ = ["check_can_sample", "check_palette", "check_sampling", "fit_palette", "generate", "load_imagegpt"]
__all__ += ["model_to_use", "read_palette", "replace_palette", "rows_to_show", "save_imagegpt"]
