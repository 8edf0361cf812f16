"""Training, fine-tuning and scoring classifiers."""

from trainkit.tasks.classification.backbones import (
    build_classifier,
    keep_base,
    locate_pretrained,
    open_pretrained,
    own_base,
    starting_model,
)
from trainkit.tasks.classification.crops import random_window, resized_crops
from trainkit.tasks.classification.evaluation import (
    class_figures,
    gives_several,
    images_to_score,
    label_matrix,
    label_names,
    predict,
    score,
    shifted_views,
)
from trainkit.tasks.classification.features import backbone_fingerprint, extract_features
from trainkit.tasks.classification.heads import (
    INVERSE_PENALTY,
    class_weights,
    feature_sets,
    filling_a_batch,
    fit_head,
    some_of_each,
)
from trainkit.tasks.classification.preprocessing import channel_statistics
from trainkit.tasks.classification.reports import names_of, plot_confusion, write_csv, write_predictions

__all__ = ["INVERSE_PENALTY", "backbone_fingerprint", "build_classifier", "channel_statistics", "class_figures"]
__all__ += ["class_weights", "extract_features", "feature_sets", "filling_a_batch", "fit_head", "gives_several"]
__all__ += ["images_to_score", "keep_base", "label_matrix", "label_names", "locate_pretrained", "names_of"]
__all__ += ["open_pretrained", "own_base", "plot_confusion", "predict", "score", "shifted_views", "some_of_each"]
__all__ += ["starting_model", "write_csv", "write_predictions"]
__all__ += ["random_window", "resized_crops"]
