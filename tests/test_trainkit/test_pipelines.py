"""Using a saved model from Python: it gives what the scripts give, from any folder and from the hub."""

import csv
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from huggingface_hub import ModelCard
from launching import ROOT, command, contents, install, launch, refusal, results
from mock_hub import serving
from PIL import Image, ImageDraw
from stored_runs import CASES, RELEASES, words_of

import trainkit as tk
from models.resnet import ResNet
from trainkit.data.images import as_item
from trainkit.pipelines import pipeline
from trainkit.run.model_card import MODEL
from trainkit.tasks.meta import few_shot_logits, learner_framing, teach

pytestmark = pytest.mark.long

CLASSES = ["cat", "<b>dog|[x](y)", "7"]
SHORT = "--smoke --max-steps 2"
COMMANDS = {
    "cifar": f"train_cifar.py {SHORT} --data photos",
    "timm": f"train_cifar.py {SHORT} --data photos --model test_vit --image-size 32",
    "tuned": f"finetune_classifier.py {SHORT} --data photos",
    "igpt": f"pretrain_imagegpt.py {SHORT}",
    "bert": f"pretrain_imagegpt.py {SHORT} --objective bert",
    "vqvae": f"train_vqvae.py {SHORT} --data photos",
    "var": f"train_var.py {SHORT} --data photos --vae runs/vqvae",
    "pn": f"train_meta.py {SHORT} -mc pn",
    "triplane": "train_triplane.py --smoke",
    "scene": "fit_triplane.py --smoke",
    "template": f"template.py {SHORT}",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, digit_folders):
    """A folder with a run of each kind, and the files that the snippets name."""
    home = tmp_path_factory.mktemp("private-place")
    for digit, name in enumerate(CLASSES):
        shutil.copytree(digit_folders / str(digit), home / "photos" / name)
        for number, file in enumerate(sorted((digit_folders / str(digit + 3)).iterdir())[:5]):
            folder = home / ("few_examples" if number < 3 else "new") / f"digit {digit + 3}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.open(file).resize((30 + number, 24)).save(folder / file.name)
    for name, file in zip(("a.jpg", "b.jpg", "photo.jpg"), sorted(home.glob("new/*/*")), strict=False):
        Image.open(file).convert("RGB").save(home / name)
    toy = Image.new("RGBA", (50, 40))
    ImageDraw.Draw(toy).ellipse((10, 5, 40, 35), "red")
    for name in ("toy.png", "object.png"):
        toy.save(home / name)
    for name, words in COMMANDS.items():
        launch(*words.replace("photos", str(home / "photos")).split(), "--output-dir", f"runs/{name}", cwd=home)
    return home


@pytest.fixture
def home(trained, monkeypatch):
    monkeypatch.chdir(trained)
    return trained


def assert_same_predictions(table, predict):
    rows = list(csv.DictReader(table.read_text().splitlines()))
    answers = predict([Path(row["file"]) for row in rows])
    assert len(rows) == 6 and [each[0]["label"] for each in answers] == [row["class"] for row in rows]
    assert [each[0]["score"] for each in answers] == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-3)


def assert_same_images(images, folder):
    files = sorted(folder.glob("samples/**/*.png"), key=lambda file: file.name)
    assert len(images) == len(files) > 0
    for image, file in zip(images, files, strict=True):
        np.testing.assert_array_equal(image, Image.open(file))


@pytest.mark.parametrize("name", ["cifar", "timm", "tuned"])
def test_a_classifier_predicts_as_its_script_does(home, tmp_path, name):
    launch(
        COMMANDS[name].split()[0], "--init-from", f"runs/{name}", "--predict", "new", "--output-dir", tmp_path, cwd=home
    )
    classify = pipeline(f"runs/{name}")
    assert_same_predictions(tmp_path / "predictions.csv", classify)
    assert classify(Image.open("toy.png")) == classify("toy.png") == classify(["toy.png"])[0]
    assert classify.features(["a.jpg", "b.jpg"]).ndim == 2


def test_a_learner_predicts_as_its_script_does(home):
    launch("meta_train_score.py", "-l", "runs/pn", "--support", "few_examples", "--predict", "new", cwd=home)
    (table,) = home.glob("runs/pn/evaluations/*/predictions.csv")
    classify = pipeline("runs/pn")
    assert_same_predictions(table, lambda images: classify(images, support="few_examples"))


def test_a_learner_says_if_it_cannot_take_the_examples(home):
    with pytest.raises(tk.UserError, match="as many examples of each class, and one has 1"):
        pipeline("runs/pn")("a.jpg", support={"one": ["a.jpg"], "two": ["a.jpg", "b.jpg"]})
    assert "go together" in refusal("meta_train_score.py", "-l", "runs/pn", "--predict", "new", cwd=home)


@pytest.mark.parametrize("learner", ["pn", "gemcl", "oml", "anml", "alpaca", "tf"])
def test_an_images_logits_do_not_depend_on_the_others_that_a_learner_is_asked(tmp_path, learner):
    launch("train_meta.py", *SHORT.split(), "-mc", learner, "--output-dir", tmp_path)
    model = pipeline(tmp_path).model
    config = model.config
    shape = (config.tasks * config.train_shots + 3, config.x_w, config.x_w)
    pixels = torch.randint(256, shape, dtype=torch.uint8)[:, None].expand(-1, 3, -1, -1)
    support = pixels[3:].permute(0, 2, 3, 1).numpy().reshape(config.tasks, config.train_shots, *shape[1:], 3)
    examples = {str(label): [as_item(Image.fromarray(each)) for each in own] for label, own in enumerate(support)}
    taught = teach(model, config, examples, learner_framing(config, tk.read_record(tmp_path)))
    together = few_shot_logits(taught, pixels[:3])
    assert together.shape == (3, config.tasks)
    torch.testing.assert_close(few_shot_logits(taught, pixels[2:3]), together[2:], atol=1e-4, rtol=1e-3)


def test_var_samples_as_its_script_does(home, tmp_path):
    flags = "--model", "runs/var", "--seed", 3, "--classes", "cat", "7", "--output-dir"
    launch("sample_var.py", *flags, tmp_path / "free", "--samples", 5, cwd=home)
    launch(
        "sample_var.py", *flags, tmp_path / "box", "--samples", 1, "--inpaint", "a.jpg", "--box", 0, 0, 1, 0.5, cwd=home
    )
    generate = pipeline("runs/var")
    assert_same_images(generate(count=5, classes=["cat", "7"], seed=3), tmp_path / "free")
    assert_same_images(generate.inpaint(["a.jpg"], (0, 0, 1, 0.5), classes="cat", seed=3), tmp_path / "box")


def test_var_uses_its_stored_sampling_settings(stored):
    folder = stored("cf1ab9e", "var-small") / "finished"
    sampling = pipeline(folder).sampling
    assert (sampling.cfg, sampling.top_p) == (2, 0.7)


def test_imagegpt_samples_as_its_script_does(home, tmp_path):
    flags = "--model", "runs/igpt", "--seed", 3, "--output-dir"
    launch("sample_imagegpt.py", *flags, tmp_path / "free", "--samples", 3, cwd=home)
    launch("sample_imagegpt.py", *flags, tmp_path / "half", "--samples", 1, "--complete", "a.jpg", cwd=home)
    generate = pipeline("runs/igpt")
    assert_same_images(generate(count=3, seed=3), tmp_path / "free")
    assert_same_images(generate.complete(["a.jpg"], seed=3), tmp_path / "half")


def test_a_tokenizer_reconstructs_with_the_psnr_that_its_script_reports(home, tmp_path):
    shutil.copytree(home / "photos" / "cat", tmp_path / "cats")
    files = sorted(tmp_path.glob("cats/*"))
    copy = shutil.copytree(home / "runs/vqvae/model", tmp_path / "copy")
    flags = "--eval-only", "--unseen-data", "--init-from", copy, "--data", tmp_path / "cats"
    launch("train_vqvae.py", *flags, "--output-dir", tmp_path / "out")
    errors = np.array(pipeline(copy)(files), float) - np.array([Image.open(file).convert("RGB") for file in files])
    assert results(tmp_path / "out")["psnr"] == pytest.approx(10 * np.log10(255**2 / np.mean(errors**2)), abs=0.01)


@pytest.mark.parametrize("name", ["triplane", "scene"])
def test_a_mesh_has_its_scripts_vertices(home, tmp_path, name):
    photo = ["toy.png"] if name == "triplane" else []
    flags = "--mesh", "ply", "--mesh-resolution", 24, "--frames", 1, "--image-size", 8, "--output-dir", tmp_path
    launch("render_triplane.py", "--model", f"runs/{name}", *flags, *(f"--photo={each}" for each in photo), cwd=home)
    mesh = pipeline(f"runs/{name}")(*photo, resolution=24)
    theirs = trimesh.load(tmp_path / "mesh.ply", process=False)
    assert len(mesh.vertices) > 50
    np.testing.assert_allclose(mesh.vertices, theirs.vertices, atol=1e-5)
    np.testing.assert_array_equal(mesh.visual.vertex_colors, theirs.visual.vertex_colors)


def test_a_pipeline_prints_nothing_and_writes_nothing(home, capfd):
    before = contents(home)
    state = torch.get_rng_state()
    for name in COMMANDS.keys() - {"template"}:
        assert not pipeline(home / "runs" / name).model.training
    pipeline("runs/var")(count=1)
    assert capfd.readouterr() == ("", "") and contents(home) == before and torch.equal(state, torch.get_rng_state())


def test_timm_gives_our_logits(home):
    import timm

    theirs = timm.create_model("local-dir:runs/timm/model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    pixels = torch.randint(256, (3, 32, 32), dtype=torch.uint8)
    image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
    torch.testing.assert_close(theirs(transform(image)[None]), pipeline("runs/timm").model(pixels[None]))
    assert sorted(theirs.pretrained_cfg["label_names"]) == sorted(CLASSES)


@pytest.mark.parametrize("name", ["cifar", "timm", "tuned", "igpt", "vqvae"])
def test_pixels_from_0_to_1_are_refused(home, name):
    model = pipeline(f"runs/{name}").model
    side = {"timm": 32, "tuned": getattr(getattr(model, "preprocessing", None), "side", 0)}.get(name, 8)
    with pytest.raises(ValueError, match=r"takes pixels in \[0, 255\]"):
        getattr(model, "tokenise", model)(torch.rand(2, 3, side, side))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: pipeline("runs/cifar")(torch.rand(3, 8, 8)), "path or a PIL image"),
        (lambda: pipeline("runs/cifar")("absent.jpg"), "absent.jpg"),
        (lambda: pipeline("runs/cifar")([]), "empty"),
        (lambda: pipeline("runs/var")(classes=["cow"]), "cow"),
        (lambda: pipeline("runs/var")("a.jpg"), "count should be"),
        (lambda: pipeline("runs/var")(guidance=2), "guidance"),
        (lambda: pipeline("runs/bert")(count=1), "sampl"),
        (lambda: pipeline("runs/absent"), "holds no model"),
        (lambda: pipeline("runs/template"), "tk.load_weights"),
        (lambda: pipeline("nobody/nothing"), "could not be fetched from the hub"),
    ],
)
def test_a_mistake_raises_one_clear_error(home, use, message):
    with pytest.raises(tk.UserError, match=message):
        use()


def test_an_edited_model_needs_its_class(home, tmp_path):
    class Doubled(ResNet):
        def forward(self, images):
            return 2 * super().forward(images)

    stock = pipeline("runs/cifar").model
    model = Doubled(stock.config).eval()
    model.load_state_dict(stock.state_dict())
    tk.save_model(model, tmp_path)
    with pytest.raises(tk.UserError, match=r'model_class="YOUR_FILE.py:Doubled"'):
        pipeline(tmp_path)
    assert pipeline(tmp_path, model_class=Doubled)("a.jpg")[0]["score"] > pipeline("runs/cifar")("a.jpg")[0]["score"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_card_has_the_results_as_text_and_no_path(home, name):
    run = home / "runs" / name
    card = ModelCard.load(run / "model" / "README.md")
    scores = {each.metric_type: each.metric_value for each in card.data.eval_results}
    assert scores and scores.items() <= results(run).items()
    assert "## Limits" in card.text and "| --seed | 42 |" in card.text.replace("\\", "")
    assert ("- \\<b\\>dog\\|\\[x\\]\\(y\\)" in card.text) == (name in ("cifar", "timm", "tuned", "var"))
    assert [path for path, content in contents(run / "model").items() if b"private-place" in content] == []


def snippets_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def snippets_of_cards(home, place):
    cards = (home / "runs" / name / "model" / "README.md" for name in COMMANDS)
    return [snippets_of(card).replace(MODEL, f"{place}/{card.parents[1].name}") for card in cards]


def test_the_snippets_of_the_manual_run(home, tmp_path):
    (tmp_path / "page.py").write_text(snippets_of(ROOT / "docs" / "using-a-model.md"))
    assert "'label': 'digit " in launch(tmp_path / "page.py", cwd=home)
    palette = json.loads((home / "runs/igpt/model/preprocessor_config.json").read_text())["clusters"]
    colours = {tuple(each) for each in np.rint(127.5 * (np.array(palette) + 1)).tolist()}
    for name in ("from-tokens.png", "sample.png"):
        assert set(map(tuple, np.array(Image.open(name)).reshape(-1, 3).tolist())) <= colours


def test_each_cards_snippet_runs_on_a_copy_beside_an_installed_package(home, tmp_path):
    target, _ = install(tmp_path)
    for name in COMMANDS:
        shutil.copytree(home / "runs" / name / "model", tmp_path / "copies" / name)
    where = "import trainkit; print(trainkit.__file__)"
    program = "\n".join([where, *snippets_of_cards(home, tmp_path / "copies")]).replace("use()", "use(resolution=24)")
    printed = command(sys.executable, "-c", program, cwd=home, env={"PYTHONPATH": str(target)})
    assert printed.startswith(str(target)) and str(pipeline("runs/cifar")("photo.jpg")) in printed


UNREACHABLE = """
import trainkit as tk
try:
    pipeline("me/absent")
except tk.UserError as error:
    print(error)
"""


def test_each_cards_snippet_runs_by_hub_id(home, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "trapped"), "w")

    for name in COMMANDS:
        copy = shutil.copytree(home / "runs" / name / "model", tmp_path / "hub" / "me" / name)
        (copy / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
        (copy / "modeling.py").write_text("raise SystemExit(1)")
    program = "\n".join([*snippets_of_cards(home, "me"), UNREACHABLE])
    program = program.replace("local-dir:", "hf-hub:").replace("use()", "use(resolution=24)")
    with serving(tmp_path / "hub", tmp_path / "cache") as (env, downloaded):
        printed = command(sys.executable, "-c", program, cwd=home, env=env)
    assert str(pipeline("runs/pn")("photo.jpg", support="few_examples")) in printed
    assert "me/absent is no local path, and its config.json could not be fetched" in printed
    assert {file.suffix for file in downloaded} == {".json", ".safetensors"} and not (tmp_path / "trapped").exists()


USES = {
    "train_cifar.py": lambda use: use("a.jpg")[0]["label"].isdigit(),
    "finetune_classifier.py": lambda use: use("a.jpg")[0]["label"].isdigit(),
    "pretrain_imagegpt.py": lambda use: use.features("a.jpg").isfinite().all(),
    "train_vqvae.py": lambda use: use("a.jpg").size == (8, 8),
    "train_var.py": lambda use: use(count=2)[1].size == (8, 8),
    "train_meta.py": lambda use: use.model.config.input_type == "vector",
    "smoke_triplane.py": lambda use: callable(use),
    "fit_triplane.py": lambda use: callable(use),
    "train_triplane.py": lambda use: use.model.config.image_size == 16,
}


@pytest.mark.parametrize("commit", RELEASES)
def test_the_models_of_each_release_load(home, stored, commit):
    cases = [case for case in CASES[commit] if words_of(case)[0] in USES]
    root = stored(commit, *cases).parent
    for case in cases:
        (best,) = root.glob(f"{case}/runs/*/best")
        assert USES[words_of(case)[0]](pipeline(best)), case
