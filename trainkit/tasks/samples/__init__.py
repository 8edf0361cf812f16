"""Writing a sampler's output, and scoring it."""

from trainkit.run.links import link_through_samples
from trainkit.tasks.samples.progress import UNFINISHED, add_samples, finish_samples, resume_samples
from trainkit.tasks.samples.scoring import (
    ARRAYS,
    NpzImages,
    feature_network,
    has_only_statistics,
    inception_score,
    read_samples,
    samples_fingerprint,
    stored_gaussian,
)

__all__ = ["ARRAYS", "UNFINISHED", "NpzImages", "add_samples", "feature_network", "finish_samples"]
__all__ += ["has_only_statistics", "inception_score", "read_samples", "resume_samples", "samples_fingerprint"]
__all__ += ["link_through_samples", "stored_gaussian"]
