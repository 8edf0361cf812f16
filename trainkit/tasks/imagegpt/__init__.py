"""What the ImageGPT scripts share."""

from trainkit.tasks.imagegpt.checkpoint_format import load_imagegpt, model_to_use, save_imagegpt
from trainkit.tasks.imagegpt.palette import fit_palette, read_palette

__all__ = ["fit_palette", "load_imagegpt", "model_to_use", "read_palette", "save_imagegpt"]
