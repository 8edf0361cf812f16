"""The trainer and the scorer, launched."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from launching import contents, launch, metrics, refusal, results, weights

from models.meta import LEARNERS, MetaConfig
from trainkit import DataRequest, derive_seed, digest
from trainkit.tasks.meta.classes import read_pool
from trainkit.tasks.meta.config import typed
from trainkit.tasks.meta.episodes import Stream, draw_episodes
from trainkit.tasks.meta.reports import scores_along, summarise
from trainkit.tasks.meta.runs import build_learner, read_weights

TRAIN, SCORE = "train_meta.py", "meta_train_score.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meta")
    launch(TRAIN, "--smoke", "-l", folder, "-o", "max_train_steps=7|batch_size=6|num_bites=2", "--batch-size", 4)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def scores(folder, *flags, **settings):
    launch(SCORE, "-l", folder, *flags, **settings)
    return results(folder, "meta_train_scores.json")


def as_upstreams(run, folder, **changes):
    """The same weights as the authors' trainer would have left them, beside an older checkpoint that sorts later."""
    config = results(run, "run.json")["options"]["config"] | dict(max_train_steps=10**6, eval_iters=1, **changes)
    config = {key: value for key, value in config.items() if not key.endswith("_classes")}
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    state = {f"module.{name}": value for name, value in weights(run).items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save({"step": 10**6, "config": config, "model": state}, folder / "ckpt-1000000.pt")
    torch.save({"step": 997500, "config": config, "model": {}}, folder / "ckpt-997500.pt")
    return folder


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        *(f"-mc {name}" for name in ("tf", "linear_tf", "performer", "tf_y2", "oml", "gemcl", "gemcl_map")),
        "-mc pn -o optim_args.lr=1e-4",
        "-mc anml -o tasks=2|batch_size=2|eval_batch_size=4|optim_args.lr=3e-4",
        "-mc anml -dc sine",
        "-mc oml_resnet -o resnet_layers=[1,1,1,1]|batch_size=4",
        "-mc oml -dc casia_rot --data digits --image-size 16 -o meta_test_tasks=4",
        "-mc tf -dc casia_comp --data digits -o meta_test_tasks=4|batch_size=2|eval_batch_size=4",
    ],
)
def test_every_learner_trains_and_is_scored(flags, tmp_path):
    steps = 30 if "anml -o" in flags or "casia_rot" in flags else 12  # those two are slow to leave the plateau
    launch(
        TRAIN,
        "--smoke",
        *flags.split(),
        "--max-steps",
        steps,
        "--log-every",
        steps // 3,
        "--eval-iters",
        1,
        "-l",
        tmp_path,
    )
    first, _, last = metrics(tmp_path)
    scored, classifies = scores(tmp_path, "--meta-test", "--forgetting"), "-dc" not in flags
    assert last["loss/train"] < first["loss/train"]
    assert scored["loss/test"] == pytest.approx(results(tmp_path)["loss/test"], rel=1e-4)
    assert ("acc/train" in scored) == ("acc/train" in last) == classifies
    name = "acc" if classifies else "loss"
    assert scored[f"{name}_matrix/test"][-1] == pytest.approx(scored[f"{name}_by_task/test"], rel=1e-4)
    assert (tmp_path / "forgetting.png").exists()


@pytest.mark.parametrize("model", ["ContinualTransformer", "OML", "ANML"])
def test_a_row_of_the_forgetting_matrix_is_the_score_of_a_shorter_episode(model):
    sizes = dict(input_type="vector", output_type="vector", hidden_dim=16, tf_layers=1, train_shots=2, test_shots=3)
    config = MetaConfig(model, tasks=4, **sizes)
    learner = LEARNERS[model](config).eval()
    episodes = draw_episodes(Stream(config, 0, "any", torch.device("cpu")), range(5))
    with torch.no_grad():
        matrices = scores_along(learner, episodes, config)
        if model == "ContinualTransformer":  # it can also hide the later tasks by its attention mask
            losses = learner(episodes._replace(attach=torch.full((5, 12), 3))).loss
        else:
            losses = learner(episodes._replace(train_x=episodes.train_x[:, :4], train_y=episodes.train_y[:, :4])).loss
    torch.testing.assert_close(matrices[:, 1, :2], losses.view(5, 4, 3).mean(2)[:, :2])
    assert matrices[:, 1, 2:].isnan().all()


def test_forgetting_is_the_fall_from_each_tasks_best_mean():
    nan = float("nan")
    one = [[0.9, nan, nan], [0.6, 0.8, nan], [0.5, 0.7, 1.0]]
    other = [[0.5, nan, nan], [1.0, 0.6, nan], [0.3, 0.5, 1.0]]
    found = summarise(torch.tensor([one, other]), classifies=True)  # the episodes fall by 0.1 and 0.4
    assert found["acc_matrix"] == [pytest.approx(row) for row in ([0.7], [0.8, 0.7], [0.4, 0.6, 1.0])]
    assert (found["forgetting"], found["forgetting_ci95"]) == pytest.approx((0.25, 1.96 * 0.15))
    assert summarise(1 - torch.tensor([one, other]), classifies=False)["forgetting"] == pytest.approx(0.25)


def test_a_flag_beats_an_override_and_the_split_is_stored(run):
    options = results(run, "run.json")["options"]
    assert [options[name] for name in ("batch_size", "grad_accum", "max_steps")] == [4, 2, 7]
    train, test = (options["config"][f"meta_{side}_classes"] for side in ("train", "test"))
    assert sorted(train + test) == list("0123456789") and len(test) == 4
    assert "hidden_dim was 64, is now 32" in refusal(TRAIN, "--smoke", "-l", run, "-o", "hidden_dim=32")


def test_the_score_is_the_mean_over_episodes_for_any_processes_batch_or_bites(run, accelerator):
    before, one = contents(run), scores(run, "--episodes", 23, "--meta-test")
    assert contents(run).items() >= before.items()
    assert torch.load(run / "meta_train_scores.pt") == {name: one[name] for name in ("loss/train", "acc/train")}
    three = scores(run, "--episodes", 23, "--batch-size", 10, "-o", "num_bites=3", processes=3)
    for name in ("loss/train", "acc/train", "acc_ci95/train", "loss_by_task/train"):
        assert three[name] == pytest.approx(one[name], rel=1e-5)

    stored = results(run, "run.json")["options"]["config"]
    config = typed(MetaConfig, stored)
    pool = read_pool(accelerator, DataRequest("digits"), config, "digits")
    stream = Stream(config, derive_seed(42, "scoring"), "meta-train", "cpu", pool, stored["meta_train_classes"])
    learner = build_learner(config, read_weights(str(run))).eval()
    losses = learner(draw_episodes(stream, range(23))).loss.detach().view(23, 3, 2).numpy()
    assert one["loss_by_task/train"] == pytest.approx(losses.mean((0, 2)), rel=1e-5)
    assert one["loss_ci95/train"] == pytest.approx(1.96 * losses.mean((1, 2)).std(ddof=1) / np.sqrt(23), rel=1e-3)
    assert one["acc_gap"] == one["acc/train"] - one["acc/test"] and one["examples"] == 23


def test_a_transformer_is_scored_at_other_counts_but_not_as_another_learner(run):
    scored = scores(run, "--tasks", 2, "-mc", "cfg/model/tf.yaml", "-o", "train_shots=9|hidden_dim=64|eval_iters=1")
    assert (len(scored["acc_by_task/train"]), scored["train_shots"], scored["examples"]) == (2, 9, 32)
    assert "sets tf_ln to False" in refusal(SCORE, "-l", run, "-o", "tf_ln=false")
    assert "too few label codes for 4 tasks" in refusal(SCORE, "-l", run, "--tasks", 4)


def test_an_unfinished_run_is_scored_only_on_request_and_loss_terms_end_on_time(tmp_path):
    flags = ["--smoke", "-dc", "sine", "-l", tmp_path, "--log-every", 1, "--stop-after", 2]
    for _ in range(2):
        launch(TRAIN, *flags, "-o", "attn_loss_steps=2|lr_sched_args.step_size=3")
    assert ["loss_attn/layer1" in row for row in metrics(tmp_path)] == [True, True, False, False]
    assert [row["lr"] for row in metrics(tmp_path)] == [1e-3, 1e-3, 5e-4, 5e-4]
    assert "unfinished, at step 4 of 400" in refusal(SCORE, "-l", tmp_path)
    assert scores(tmp_path, "--allow-unfinished")["steps"] == 4


def test_an_upstream_run_scores_as_ours_does_once_its_split_is_known(run, tmp_path):
    theirs = as_upstreams(run, tmp_path / "theirs", dataset="cifar100")
    assert "official files" in refusal(SCORE, "-l", theirs, "--data", "digits")
    classes = results(run, "run.json")["options"]["config"]["meta_test_classes"]
    scored = scores(theirs, "--data", "digits", "--meta-test-classes", *classes)
    assert scored["loss/train"] == pytest.approx(scores(run, "--episodes", 32)["loss/train"])
    assert scored["steps"] == 10**6

    assert "--init-from" in refusal(TRAIN, "--smoke", "-l", theirs, "--resume")
    launch(TRAIN, "--smoke", "--init-from", theirs, "-o", "optim_args.lr=0", "--max-steps", 1, "-l", tmp_path / "new")
    assert torch.equal(weights(tmp_path / "new")["output.weight"], weights(run)["output.weight"])
    (theirs / "ckpt-1000000.pt").rename(theirs / "ckpt-999999.pt")
    assert "unfinished" in refusal(SCORE, "-l", theirs)


@pytest.mark.parametrize(
    ("override", "cause"),
    [("optim=Adamm", "Adamm is not a class"), ("optim_args.rate=1", "'rate'"), ("tasks=5", "use -o tasks=4")],
)
def test_bad_input_gets_one_line(override, cause):
    assert cause in refusal(TRAIN, "--smoke", "-o", override)


def test_the_smoke_preset_learns_its_classes_and_the_scorer_shows_the_overfitting(tmp_path):
    launch(TRAIN, "--smoke", "-l", tmp_path)
    scored = scores(tmp_path, "--meta-test", "--episodes", 128)
    assert scored["acc/train"] > 0.6  # chance is a third
    assert scored["acc_gap"] > scored["acc_gap_ci95"]


def test_new_classes_are_all_scored_as_meta_test_classes(run):
    launch(SCORE, "-l", run, "--new-classes", "--episodes", 4)
    (scored,) = map(results, (run / "evaluations").iterdir())
    assert scored["split"] == digest({"test": list("0123456789")}) and "acc/train" not in scored
