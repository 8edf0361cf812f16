"""Training, fine-tuning and scoring classifiers."""

from trainkit.data.sets import read_part
from trainkit.tasks.classification.backbones import (
    build_classifier,
    keep_base,
    locate_pretrained,
    open_pretrained,
    own_base,
    starting_model,
)
from trainkit.tasks.classification.crops import WINDOW_NOISE, random_windows, resized_crops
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
from trainkit.tasks.classification.features import backbone_fingerprint, extract_features, features_of_readable
from trainkit.tasks.classification.heads import (
    FeatureSet,
    class_weights,
    feature_sets,
    filling_a_batch,
    fit_head,
    regression,
    some_of_each,
)
from trainkit.tasks.classification.joint_loss import add_pixel_head, pretraining_loss
from trainkit.tasks.classification.preprocessing import channel_statistics
from trainkit.tasks.classification.reports import names_of, plot_confusion, write_csv, write_predictions
from trainkit.tasks.classification.timm_format import save_timm_classifier

__all__ = ["WINDOW_NOISE", "FeatureSet", "add_pixel_head", "backbone_fingerprint", "build_classifier"]
__all__ += ["channel_statistics", "class_figures", "class_weights", "extract_features", "feature_sets"]
__all__ += ["features_of_readable", "filling_a_batch", "fit_head", "gives_several", "images_to_score", "keep_base"]
__all__ += ["label_matrix", "label_names", "locate_pretrained", "names_of", "open_pretrained", "own_base"]
__all__ += ["plot_confusion", "predict", "pretraining_loss", "random_windows", "read_part", "regression"]
__all__ += ["resized_crops", "save_timm_classifier", "score", "shifted_views", "some_of_each", "starting_model"]
__all__ += ["write_csv", "write_predictions"]
