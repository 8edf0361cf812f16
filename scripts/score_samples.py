#!/usr/bin/env python
"""Say how near a model's samples are to real images: the Fréchet distance, KID, precision and recall.

    python scripts/score_samples.py --smoke
    python scripts/score_samples.py --samples runs/SAMPLES --data my_photos --features facebook/dinov2-small --baseline
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/score_samples.py \\
        --samples runs/SAMPLES --data VIRTUAL_imagenet256_labeled.npz

With Inception's features, `fd` is the FID, and the Inception Score is added. Metrics compare only under one feature
network, at the same sizes.
nearest.png shows the samples that are nearest to a reference image. docs/scoring.md has the method.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator
from PIL.Image import Resampling
from torch import Tensor

import trainkit as tk
from models.distances import NEIGHBOURS, compare, frechet_distance, gaussian_of, nearest
from trainkit import option
from trainkit.tasks.classification import extract_features, features_of_readable
from trainkit.tasks.samples import (
    ARRAYS,
    NpzImages,
    feature_network,
    has_only_statistics,
    inception_score,
    link_through_samples,
    read_samples,
    samples_fingerprint,
    stored_gaussian,
)

PUBLISHED_SAMPLES = 50_000
SAMPLES_SHOWN = 12
MOST_REAL = 0.1  # the share of the samples that may be identical to reference images


@dataclass
class Options(tk.DataOptions):
    omitted = ("unseen_data",)
    samples: str | None = option(None, "a folder of images, a sampler's output folder, or an .npz or .npy")
    samples_where: list[str] = option(
        [], "choose among the samples' files, as --where does in --data", words="repeated"
    )
    image_size: int | None = option(
        None, "side of the samples and the reference; by default the samples'", low=1, high=8192
    )
    reference: Literal["train", "eval"] = option("train", "the split of --data to compare with")
    reference_images: int | None = option(None, "use only this many of them", low=NEIGHBOURS + 1)
    resample: Literal["lanczos", "bilinear"] = option("lanczos", "how --data is resized; ImageGPT learns bilinear")
    baseline: bool = option(False, "also score as many held-out real images, which is as good as samples can be")
    features: str = option("inception", "inception, or a backbone's hub id or folder, such as facebook/dinov2-small")
    feature_size: int | None = option(None, "side that the backbone sees; by default its own", low=1, high=2048)
    inception_weights: str | None = option(None, "torch-fidelity's weights file, where it cannot be downloaded")
    batch_size: int = option(64, "images per forward pass, over all processes", low=1, free=True)
    tf32: bool = option(False, "TF32 on a GPU, which moves the metrics a little")


def some_of(images: tk.ImageSet, count: int | None) -> tk.ImageSet:
    """The same ones under every --seed."""
    if count is None or count >= len(images):
        return images
    return images.subset(torch.randperm(len(images), generator=tk.generator("reference"))[:count].sort().values)


def real_images(accelerator: Accelerator, options: Options, side: int) -> tuple[Any, Any, Any]:
    """The reference if it has images, the held-out images, and the fingerprint with whatever else expires a cache."""
    if options.baseline and (options.reference == "eval" or options.data.endswith(ARRAYS)):
        raise tk.UserError("--baseline needs held-out images beside the reference: give --data with its training split")
    if has_only_statistics(options.data):
        return None, None, [tk.files_fingerprint([Path(options.data).expanduser()])]
    if options.data.endswith(ARRAYS):
        images = read_samples(options.data, side, whole=False)
        return images, None, [samples_fingerprint(images)]
    data = tk.load_splits(accelerator, options, side, training=False, resample=Resampling[options.resample.upper()])
    reference = data.val if options.reference == "eval" else data.train
    if data.held_out and options.reference == "train" and not options.baseline:
        reference = data.train.joined(data.val)  # the data has no split of its own, and nothing needs holding out
    return reference, data.val, [data.fingerprint, data.revision]


def check_not_real(samples: tk.ImageSet, distances: Tensor, reference: Tensor) -> None:
    """A model may come near an image, but only a file that was copied has the same features."""
    is_real = distances[:, 0] < 3e-3 * reference[:4096].std(0).norm().cpu()
    if MOST_REAL < is_real.float().mean() < 1:  # all of them are a check of the metrics themselves
        example = samples.items[int(samples.rows[is_real.numpy()][0])]
        raise tk.UserError(
            f"{is_real.sum():,} of the {len(samples):,} samples are images of the reference"
            f"{f', such as {example}' if isinstance(example, Path) else ''}: leave those out, as with --samples-where"
        )


def plot_nearest(
    samples: tk.ImageSet, reference: tk.ImageSet, distances: Tensor, positions: Tensor, path: Path
) -> None:
    """A copied image would be among those with the least distance."""
    shown = distances[:, 0].argsort(stable=True)[:SAMPLES_SHOWN]

    def pixels(images: tk.ImageSet, wanted: Tensor) -> Tensor:
        in_order, places = wanted.unique(return_inverse=True)
        return images.take(in_order, torch.full((len(in_order), 8), 0.5)).images.cpu()[places]

    pictures = torch.cat([pixels(samples, shown[:, None]), pixels(reference, positions[shown])], 1)
    captions = []
    for index in shown.tolist():
        row = int(samples.rows[index])
        name = row if isinstance(samples.items, NpzImages) else Path(str(samples.items[row])).stem
        captions += [[f"sample {name}"], *([f"real, {each:.3g} away"] for each in distances[index])]
    tk.plot_captioned(pictures.flatten(0, 1), captions, path, columns=2 * (1 + NEIGHBOURS))


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, dict(data="digits", features="untrained"), argv=argv)
    options.mixed_precision = options.mixed_precision or "no"  # a launch config's bf16 would move the metrics
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    device = accelerator.device

    # The images
    if options.samples:
        samples = read_samples(options.samples, options.image_size, options.white_level, where=options.samples_where)
    elif options.smoke:
        tk.say("note: --smoke without --samples scores real images")
        samples = tk.load_splits(accelerator, options, options.image_size or 8).val
    else:
        raise tk.UserError("give --samples: a folder of images, a sampler's output folder, or an .npz")
    network = feature_network(options.features, options.feature_size, options.inception_weights, device)
    side = samples.framing.side
    reference, held_out, identity = real_images(accelerator, options, side)
    gaussian = None
    if reference is None or (options.data.endswith(".npz") and options.features == "inception"):
        gaussian = stored_gaussian(Path(options.data).expanduser())
    width = network.extractor.width
    if gaussian and (gaussian.mean.shape, gaussian.covariance.shape) != ((width,), (width, width)):
        raise tk.UserError(
            f"{options.data} has statistics of {gaussian.mean.numel()} features, and --features {options.features} "
            f"gives {width}: use the network that made them"
        )
    folder = tk.claim_output(accelerator, options, ("results.json", "nearest.png"))

    def with_features(images: tk.ImageSet, name: str, key: object = None) -> tuple[tk.ImageSet, Tensor]:
        tk.say(f"{name}: {len(images):,} of {side}x{side}")
        workers = 0 if isinstance(images.items, NpzImages) else options.workers  # an .npz is one open file
        loading = options.batch_size, workers
        if key is None:
            images, features = features_of_readable(
                accelerator, network.extractor, images, *loading, options.max_bad_share
            )
        else:
            if not isinstance(images.items, NpzImages):
                images = tk.drop_unreadable(accelerator, options, images)
            features = extract_features(accelerator, network.extractor, images, *loading, key)
        if len(images) <= NEIGHBOURS:
            raise tk.UserError(f"there are {len(images)} {name}, and the metrics need at least {NEIGHBOURS + 1}")
        if not features.sum(1).isfinite().all():
            raise tk.UserError(f"the features of the {name} are not finite: check the weights, or leave fp16 out")
        return images, features.to(device)

    # Their features
    fingerprints = {"samples": samples_fingerprint(samples), "data": identity[0], "model": network.extractor.identity}
    samples, ours = with_features(samples, "samples")
    described: dict[str, Any] = tk.on_main(accelerator, inception_score, network.extractor, ours)
    described |= network.description | {"examples": len(samples), "image_size": side}
    sizes = {"samples": len(samples), "image_size": side}
    link = link_through_samples(options.samples, options, **sizes, feature_network=network.extractor.identity)
    described["fd_statistics"] = "the file's own" if gaussian else "the reference images'"
    if gaussian and reference is None:
        tk.say("note: the reference has only statistics, so fd is the only metric that uses it")
        distance = {"fd": frechet_distance(gaussian_of(ours), gaussian)} | described | samples.bad.counts()
        tk.finish_job(accelerator, options, folder, distance, link=link, **fingerprints)
        return
    if (options.reference_images or len(reference)) < len(reference):
        tk.say("note: with --reference-images, nearest.png misses any copy of the images that are left out")
    reference = some_of(reference, options.reference_images)
    reference, theirs = with_features(reference, "reference images", (identity, options.reference))
    if len(samples) < PUBLISHED_SAMPLES:
        tk.say(
            f"note: published results use {PUBLISHED_SAMPLES:,} samples, and fewer raise fd. Compare these only "
            f"with other metrics of {len(samples):,} samples and {len(reference):,} reference images"
        )

    # The metrics
    distances, positions = tk.on_main(accelerator, lambda: [each.cpu() for each in nearest(ours, theirs, NEIGHBOURS)])
    check_not_real(samples, distances, theirs)
    results: dict[str, Any] = tk.on_main(accelerator, compare, ours, theirs, gaussian)
    results |= described | {"reference_examples": len(reference)}
    if options.baseline:
        held_out, real = with_features(some_of(held_out, len(samples)), "held-out images", (identity, "eval"))
        if len(held_out) < len(samples):  # fewer images raise fd, so the baseline compares only with as many samples
            as_many = torch.randperm(len(ours), generator=tk.generator("matched"))[: len(held_out)]
            matched = tk.on_main(accelerator, compare, ours[as_many], theirs)
            results |= {f"matched_{name}": value for name, value in matched.items()}
            tk.say(f"note: only {len(held_out):,} images are held out, so compare real_fd with matched_fd")
        baseline = tk.on_main(accelerator, compare, real, theirs) | {"examples": len(held_out)}
        baseline |= tk.on_main(accelerator, inception_score, network.extractor, real)
        results |= {f"real_{name}": value for name, value in baseline.items()}
    tk.on_main(accelerator, plot_nearest, samples, reference, distances, positions, folder / "nearest.png")
    results |= (samples.bad | reference.bad).counts()
    tk.finish_job(accelerator, options, folder, results, link=link, **fingerprints)


if __name__ == "__main__":
    main()
