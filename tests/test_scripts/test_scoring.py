"""score_samples.py, and the metrics behind it."""

import shutil

import numpy as np
import pytest
import torch
from launching import contents, launch, refusal, results
from layouts import photo
from PIL import Image, ImageFilter
from torch_fidelity import calculate_metrics
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

import trainkit as tk
from models import distances
from trainkit.errors import UserError
from trainkit.tasks.classification.features import Extractor
from trainkit.tasks.samples.scoring import feature_network, inception_score, read_samples

SCRIPT = "score_samples.py"
FIGURES = ("fd", "kid", "precision", "recall")


def second_opinion(samples, reference):
    """torch-fidelity's, for sets of equal size."""
    samples, reference = samples.double(), reference.double()
    fid = fid_statistics_to_metric(*map(fid_features_to_statistics, (samples, reference)), verbose=False)
    kid = kid_features_to_metric(samples, reference, kid_subsets=1, kid_subset_size=len(samples), verbose=False)
    both = prc_features_to_metric(samples, reference, verbose=False)
    values = fid["frechet_inception_distance"], kid["kernel_inception_distance_mean"], both["precision"], both["recall"]
    return dict(zip(FIGURES, values, strict=True))


@pytest.mark.parametrize(("count", "width"), [(400, 8), (60, 100)])
def test_the_four_figures_are_torch_fidelitys_in_blocks_of_any_size(count, width, monkeypatch):
    mixing = torch.randn(5, width)
    samples = 2 + 0.7 * torch.randn(count, 5) @ mixing + 0.1 * torch.randn(count, width)
    reference = 2.3 + torch.randn(count, 5) @ mixing + 0.1 * torch.randn(count, width)
    expected = second_opinion(samples, reference)
    assert 0 < expected["recall"] < expected["precision"]
    for tile in (2048, count // 3 - 1):
        monkeypatch.setattr(distances, "TILE", tile)
        assert distances.compare(samples, reference) == pytest.approx(expected, rel=1e-4)


def test_fd_is_the_closed_form_of_two_gaussians():
    turn = torch.linalg.qr(torch.randn(3, 3).double())[0]
    one = distances.Gaussian(torch.zeros(3).double(), turn @ torch.tensor([1.0, 4, 9]).double().diag() @ turn.T)
    other = distances.Gaussian(torch.ones(3).double(), turn @ torch.tensor([4.0, 4, 0]).double().diag() @ turn.T)
    assert distances.frechet_distance(one, other) == pytest.approx(3 + (1 - 2) ** 2 + (3 - 0) ** 2)
    # In two dimensions the root's trace is known for any covariances.
    a, b = torch.tensor([[[2.0, 1], [1, 3]], [[5, -2], [-2, 1]]]).double()
    root = ((a @ b).trace() + 2 * (a @ b).det().sqrt()).sqrt()
    gaussians = (distances.Gaussian(torch.zeros(2), each) for each in (a, b))
    assert distances.frechet_distance(*gaussians) == pytest.approx(11 - 2 * root.item())


def pixels_of(folder):
    return np.stack([np.asarray(Image.open(file).convert("RGB")) for file in sorted(folder.rglob("*.png"))])


@pytest.mark.long
def test_every_form_of_samples_and_any_processes_give_the_same_figures(digit_folders, tmp_path):
    for file in sorted(digit_folders.glob("[0-3]/*.png"))[:101]:
        (tmp_path / "few").mkdir(exist_ok=True)
        Image.open(file).filter(ImageFilter.GaussianBlur(0.5)).save(tmp_path / "few" / file.name)
    np.savez_compressed(tmp_path / "few.npz", pixels_of(tmp_path / "few"))
    shutil.copytree(tmp_path / "few", tmp_path / "sampler" / "samples" / "a class")
    shutil.copytree(digit_folders / "9", tmp_path / "sampler" / "earlier" / "1")
    Image.new("RGB", (90, 90)).save(tmp_path / "sampler" / "grid.png")
    (tmp_path / "sampler" / "results.json").write_text("{}")

    def scored(samples, name, *more, processes=1):
        flags = ["--smoke", "--samples", samples, "--data", digit_folders, "--batch-size", 16, "--output-dir", name]
        output = launch(SCRIPT, *flags, *more, processes=processes, cwd=tmp_path, env={"XDG_CACHE_HOME": tmp_path})
        assert "published results use 50,000 samples" in output
        return results(tmp_path / name)

    first = scored("few", "a")
    assert (first["examples"], first["reference_examples"], first["image_size"]) == (101, 300, 8)
    assert first["features"] == "untrained" and "bicubic" in first["resizing"]
    assert Image.open(tmp_path / "a" / "nearest.png").width > 500
    cached = {path: path.stat().st_mtime_ns for path in tmp_path.glob("accelerate-vision/features/*.npy")}
    for other in (scored("few.npz", "b", processes=3), scored("sampler", "c", processes=2)):
        assert [other[name] for name in FIGURES] == pytest.approx([first[name] for name in FIGURES], rel=1e-4)
    assert len(cached) == 1 and all(path.stat().st_mtime_ns == time for path, time in cached.items())

    same = scored(digit_folders, "d")
    assert (same["fd"], same["precision"], same["recall"]) == pytest.approx((0, 1, 1), abs=1e-4)
    assert first["fd"] > 1 and first["recall"] < 0.6
    with_baseline = scored("few", "e", "--baseline")
    assert with_baseline["real_examples"] + with_baseline["reference_examples"] == 300
    assert with_baseline["real_recall"] > first["recall"]


def test_sure_samples_of_ten_classes_score_ten_even_if_they_are_sorted_by_class():
    features = torch.eye(10).repeat_interleave(1500, 0)
    scores = inception_score(Extractor(None, 10, "", head=50 * torch.eye(10)), features)
    assert scores["inception_score"] == pytest.approx(10, abs=0.02)


class Trap:
    def __reduce__(self):
        return print, ("the trap ran",)


@pytest.mark.long
def test_inception_takes_a_local_file_and_an_adm_reference(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: None)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = FeatureExtractorInceptionV3("inception", ["2048"], "seeded")
    for weight in network.parameters():
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.nn.init.normal_(network.fc.weight, std=1)
    torch.nn.init.normal_(network.fc.bias, std=50)
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    images = torch.randint(256, (10, 3, 6, 6), dtype=torch.uint8)
    features = network(images)[0]
    np.savez(tmp_path / "samples.npz", images[:5].permute(0, 2, 3, 1).contiguous())
    mean = features[:5].double().mean(0)
    statistics = dict(mu=mean + 0.5, sigma=np.zeros((2048, 2048)))
    np.savez(tmp_path / "reference.npz", images[5:].permute(0, 2, 3, 1).contiguous(), **statistics)

    flags = ["--samples", "samples.npz", "--data", "reference.npz", "--inception-weights", "weights.pth"]
    launch(SCRIPT, *flags, "--output-dir", "out", cwd=tmp_path)
    scores = results(tmp_path / "out")
    assert scores["fd"] == pytest.approx(2048 * 0.25 + features[:5].double().var(0).sum().item(), rel=1e-4)
    kid = kid_features_to_metric(*features.double().chunk(2), kid_subsets=1, kid_subset_size=5, verbose=False)
    assert scores["kid"] == pytest.approx(kid["kernel_inception_distance_mean"], rel=1e-3, abs=1e-4)
    weights = dict(feature_extractor_weights_path=str(tmp_path / "weights.pth"), cuda=False, verbose=False)
    theirs = calculate_metrics(input1=torch.utils.data.Subset(images, range(5)), isc=True, isc_splits=1, **weights)
    assert 1.05 < scores["inception_score"] == pytest.approx(theirs["inception_score_mean"], rel=1e-2)

    torch.save(Trap(), tmp_path / "trap.pth")
    with pytest.raises(UserError, match="cannot load Inception's weights"):
        feature_network("inception", None, str(tmp_path / "trap.pth"), torch.device("cpu"))
    assert "the trap ran" not in capsys.readouterr().out


def test_one_command_samples_several_guidance_scales(tmp_path):
    flags = ["--smoke", "--samples", 6]
    launch("sample_var.py", *flags, "--cfg", 0, 3, "--output-dir", tmp_path / "all", processes=2)
    launch("sample_var.py", *flags, "--cfg", 3, "--output-dir", tmp_path / "one")
    three = pixels_of(tmp_path / "all" / "cfg-3" / "samples").astype(int)
    assert np.abs(three - pixels_of(tmp_path / "one" / "samples")).max() <= 1
    assert (three != pixels_of(tmp_path / "all" / "cfg-0" / "samples")).any()

    before = contents(tmp_path / "all" / "cfg-0" / "samples")
    (tmp_path / "all" / "cfg-3" / "results.json").unlink()
    launch("sample_var.py", *flags, "--cfg", 0, 3, "--output-dir", tmp_path / "all", processes=2)
    assert contents(tmp_path / "all" / "cfg-0" / "samples") == before
    assert len(read_samples(str(tmp_path / "all" / "cfg-3"), None)) == 6
    assert "several folders of samples" in refusal(SCRIPT, "--smoke", "--samples", tmp_path / "all")


def test_what_cannot_be_scored_is_named(tmp_path):
    np.savez(tmp_path / "floats.npz", np.zeros((9, 8, 8, 3)))
    np.savez(tmp_path / "named.npz", images=np.zeros((9, 8, 8, 3), np.uint8), more=np.zeros(9))
    np.save(tmp_path / "wide.npy", np.zeros((9, 8, 16, 3), np.uint8))
    (tmp_path / "mixed").mkdir()
    for side in (8, 32):
        Image.new("RGB", (side, side)).save(tmp_path / "mixed" / f"{side}.png")
    np.savez(tmp_path / "three.npz", np.zeros((3, 8, 8, 3), np.uint8))
    (tmp_path / "killed" / ".unfinished").mkdir(parents=True)
    (tmp_path / "run.json").touch()
    for name, cause in {
        "": "a training run",
        "floats.npz": "needs uint8",
        "named.npz": "arr_0",
        "wide.npy": "not square",
        "mixed": "differ in size",
        "killed": "has not finished",
    }.items():
        with pytest.raises(UserError, match=cause):
            read_samples(str(tmp_path / name), None)
    assert "at least 4" in refusal(SCRIPT, "--smoke", "--samples", tmp_path / "three.npz")


def test_reference_images_scores_against_that_many(digit_folders, tmp_path):
    flags = ["--smoke", "--samples", digit_folders, "--data", digit_folders, "--reference-images"]
    launch(SCRIPT, *flags, 20, "--output-dir", tmp_path)
    assert (results(tmp_path)["reference_examples"], results(tmp_path)["recall"]) == (20, 1)  # each is a sample too
    assert "50 of the 300 samples are images of the reference" in refusal(SCRIPT, *flags, 50, cwd=tmp_path)


def test_real_images_beside_the_samples_stop_the_job_with_a_flag_that_leaves_the_samples(tmp_path):
    for at in range(12):
        for ending, image in {"input": photo(at), "output": photo(at).filter(ImageFilter.BLUR)}.items():
            image.save(tmp_path / f"{at}_{ending}.png")
    with pytest.raises(tk.UserError, match=r"pair up(?s:.*)--samples-where .*\n +gives 12 images, such as 0_output"):
        read_samples(str(tmp_path), None, where=[])
    assert len(read_samples(str(tmp_path), None, where=["suffix=output"])) == 12


def test_an_array_of_any_name_is_read(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
    np.save(tmp_path / "plain.npy", pixels)
    np.savez_compressed(tmp_path / "named.npz", images=pixels, mu=np.zeros(2), sigma=np.eye(2))
    for name in ("plain.npy", "named.npz"):
        assert (
            np.stack(list(map(read_samples(str(tmp_path / name), None).items.__getitem__, range(5)))) == pixels
        ).all()


def test_statistics_alone_give_fd_if_they_are_of_the_same_features(digit_folders, tmp_path):
    flags = ["--smoke", "--samples", digit_folders, "--data"]
    for shift in (0, 1, -1):
        np.savez(tmp_path / f"{shift}.npz", mu=np.full(32, shift), sigma=np.eye(32))
        launch(SCRIPT, *flags, tmp_path / f"{shift}.npz", "--output-dir", tmp_path / str(shift))
    middle, above, below = (results(tmp_path / str(shift)) for shift in (0, 1, -1))
    assert above["fd"] + below["fd"] - 2 * middle["fd"] == pytest.approx(2 * 32) and "kid" not in middle
    np.savez(tmp_path / "other.npz", mu=np.zeros(5), sigma=np.eye(5))
    assert "statistics of 5 features" in refusal(SCRIPT, *flags, tmp_path / "other.npz")
