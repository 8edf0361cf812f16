"""Configs, episodes and the learners' shortcuts, without launching anything."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_map_only

import trainkit as tk
from models.meta import MetaConfig
from trainkit.launch.presets import PRESETS, find_preset
from trainkit.tasks.meta.classes import Pool, read_pool, split_classes
from trainkit.tasks.meta.config import KNOWN, Recipe, overridden, read_config, typed
from trainkit.tasks.meta.episodes import Stream, draw_episodes, rotate
from trainkit.tasks.meta.runs import build_learner, learner_class

CPU = torch.device("cpu")
TINY = dict(tasks=5, train_shots=2, test_shots=3, x_c=1, x_h=16, x_w=16, hidden_dim=16, qk_dim=4, v_dim=4, y_vocab=5)
BASE = MetaConfig("ContinualTransformer", tf_layers=2, tf_heads=2, tf_ff_dim=16, favor_dim=12, **TINY)
NAMES = tuple(f"group{label // 10}/{label}" for label in range(100))


@pytest.fixture
def pool():
    """Six images of each class. An image's first two pixels are its class and its number."""
    pixels = torch.randint(256, (100, 6, 1, 16, 16), dtype=torch.uint8)
    pixels[..., 0, 0, 0], pixels[..., 0, 0, 1] = torch.arange(100)[:, None], torch.arange(6)
    return Pool(pixels.flatten(0, 1), dict(zip(NAMES, np.arange(600).reshape(100, 6), strict=True)), NAMES, (), "")


def episodes_of(config, pool, indices=(0, 1), **settings):
    return draw_episodes(Stream(config, 0, "meta-train", CPU, pool, NAMES[:8]), indices, **settings)


@pytest.mark.parametrize("path", sorted(set(PRESETS.glob("meta/*/*.yaml")) - {PRESETS / "meta/model/base.yaml"}))
def test_every_preset_runs_on_the_meta_device(path):
    model, data = (path.stem, "digits") if path.parent.name == "model" else ("tf_s", path.stem)
    keys = read_config(find_preset(model, "meta/model")) | read_config(find_preset(data, "meta/data"))
    assert keys.keys() <= KNOWN
    config_kind = tk.config_class(learner_class(keys))
    config = typed(config_kind, keys | dict(tasks=2, train_shots=1, hidden_dim=16, v_dim=8, qk_dim=8, fast_dim=8))
    pixels = torch.zeros(12, config.x_c, config.x_w, config.x_w, dtype=torch.uint8)
    pool = Pool(pixels, {"a": np.arange(6), "b": np.arange(6, 12)}, ("a", "b"), (), "")
    stream = Stream(config, 0, "meta-train", CPU, pool if config.input_type == "image" else None, pool.names)
    episodes = tree_map_only(torch.Tensor, lambda each: each.to("meta"), draw_episodes(stream, [0, 1], attach=True))
    learner = build_learner(config).to("meta")
    learner(episodes).loss.mean().backward()
    assert all(parameter.grad.is_meta for parameter in learner.parameters() if parameter.requires_grad)


def test_yaml_as_people_type_it_and_upstreams_includes(tmp_path):
    (folder := tmp_path / "cfg" / "model").mkdir(parents=True)
    (folder / "base.yaml").write_bytes(b"\xef\xbb\xbfhidden_dim: 7\r\noptim_args:\r\n  lr: 1e-4\r\n  eps: 1.0e-3\r\n")
    (folder / "mine.yaml").write_text("include: cfg/model/base.yaml\nmodel: OML\n", "utf-16")
    config = read_config(folder / "mine.yaml")
    assert config == {"hidden_dim": 7, "optim_args": {"lr": 0.0001, "eps": 0.001}, "model": "OML"}
    changed = overridden(config, "|optim_args.lr=2e-3| a.b = x=y |hidden_dim=[1, 2]")
    assert changed == config | {"optim_args": {"lr": 0.002, "eps": 0.001}, "a": {"b": "x=y"}, "hidden_dim": [1, 2]}
    (folder / "short.yaml").write_text("include: oml\noptim_args: {eps: 1}\n")
    assert [read_config(folder / "short.yaml")[key] for key in ("inner_lr", "optim_args")] == [0.03, {"eps": 1}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("include: a.yaml", "cycle"),
        ("include: nowhere.yaml", "neither a file nor a preset"),
        ("model: MAML", "'MAML', and should be one of"),
        ("model: OML\ntasks: 0", "tasks is '0'"),
        ("model: OML\ntasks: 30", "too few label codes"),
        ("model: OML\nmodel: ANML", "set twice"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("model: &a [*a]", "nested over 20"),
        ("- model", "name: value"),
    ],
)
def test_a_bad_config_is_named(text, cause, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(tk.UserError, match=cause):
        keys = read_config(tmp_path / "a.yaml")
        typed(tk.config_class(learner_class(keys)), keys)


def test_the_split_is_upstreams_or_the_users(pool, tmp_path):
    assert split_classes(pool, Recipe(meta_test_tasks=8), 5)["test"] == sorted(
        NAMES[place] for place in (23, 8, 11, 7, 48, 13, 1, 91)
    )
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfgroup3\r\n\r\n7\r\ngroup9/95 \r\n")
    split = split_classes(pool, Recipe(meta_test_classes=[tmp_path / "classes.txt"]), 5)
    assert split["test"] == [NAMES[7], *NAMES[30:40], NAMES[95]] and len(split["train"]) == 88
    with pytest.raises(tk.UserError, match="in both"):
        split_classes(pool, Recipe(meta_train_classes=["group0"], meta_test_classes=[3]), 5)
    drinks = replace(pool, members=dict.fromkeys(["caf\u00e9", "tea"]), names=("caf\u00e9", "tea"))
    assert split_classes(drinks, Recipe(meta_test_classes=["cafe\u0301"]), 1)["train"] == ["tea"]


def test_a_pool_has_every_image_in_grey_and_its_classes_in_order_of_appearance(accelerator, tmp_path):
    from datasets import Dataset

    labels = [random.Random(index).randrange(6) for index in range(60)]
    images = [
        Image.fromarray(np.random.RandomState(i).randint(256, size=(16, 16, 3), dtype="uint8")) for i in range(60)
    ]
    Dataset.from_dict({"img": images, "label": labels}).to_parquet(tmp_path / "data.parquet")
    pool = read_pool(accelerator, tk.DataRequest(str(tmp_path)), BASE, "images")
    assert list(pool.members) == [str(label) for label in dict.fromkeys(labels)]
    greys = [np.array(image.convert("L")) for image, label in zip(images, labels, strict=True) if label == 2]
    assert pool.pixels[pool.members["2"]].double().mean(0)[0].numpy() == pytest.approx(np.mean(greys, 0), abs=0.3)


def test_an_episode_has_distinct_classes_images_and_codes_and_follows_from_its_index(pool):
    batch = episodes_of(replace(BASE, y_vocab=3, y_len=2), pool, range(40), attach=True)
    marks = torch.cat([x[:, :, 0, 0, :2].view(40, 5, -1, 2) for x in (batch.train_x, batch.test_x)], 2)
    for episode, codes in zip(marks.tolist(), batch.codebook.tolist(), strict=True):
        assert len({tuple(mark) for task in episode for mark in task}) == 25 and len(set(map(tuple, codes))) == 5
        assert [len({mark[0] for mark in task}) for task in episode] == [1] * 5
    assert marks[..., 0].unique().tolist() == list(range(8))
    assert batch.test_y[7].tolist() == [task for task in range(5) for _ in range(3)]
    assert batch.attach[:, 6:9].unique().tolist() == [5, 7, 9]
    alone = episodes_of(replace(BASE, y_vocab=3, y_len=2), pool, [33], attach=True)
    torch.testing.assert_close(list(alone), [each[33:34] for each in batch])


def test_too_few_classes_or_images_are_named(pool):
    for changes, cause in [(dict(tasks=9, y_vocab=9), "8 meta-train classes"), (dict(train_shots=4), "has 6 images")]:
        with pytest.raises(tk.UserError, match=cause):
            episodes_of(replace(BASE, **changes), pool)


def test_predicting_zero_on_sine_scores_thirteen_twenty_fourths():
    batch = episodes_of(replace(BASE, input_type="vector", output_type="vector"), None, range(400))
    assert batch.test_y.square().mean().item() == pytest.approx(13 / 24, abs=0.01)
    assert batch.test_x.square().mean().item() == pytest.approx(13 / 24 + 0.01, abs=0.01)
    assert torch.cosine_similarity(batch.train_y[:, 2], batch.test_y[:, 3]).min() > 0.9999


def test_rotation_is_pillows_and_completion_splits_the_image(pool):
    for degrees in (17.0, 90.0, 201.5):
        theirs = np.array(Image.fromarray(pool.pixels[0, 0].numpy()).rotate(degrees, fillcolor=255))
        assert (rotate(pool.pixels[:1], torch.tensor([math.radians(degrees)]))[0, 0].numpy() == theirs).mean() > 0.98
    upright = episodes_of(BASE, pool).test_x.flatten(0, 1)
    turned = episodes_of(replace(BASE, output_type="vector", output_activation="angle", y_dim=2), pool)
    cos, sin = turned.test_y.flatten(0, 1).T
    assert (rotate(upright, sin.atan2(cos)) == turned.test_x.flatten(0, 1)).float().mean() > 0.999

    large = replace(pool, pixels=pool.pixels.repeat(1, 1, 2, 2).cumsum(2, dtype=torch.uint8))
    halves = episodes_of(replace(BASE, x_w=32, output_type="vector", output_activation="tanh", y_dim=512), large)
    whole = episodes_of(replace(BASE, x_h=32, x_w=32), large).test_x
    assert torch.equal(torch.cat([halves.test_x.flatten(2), halves.test_y], 2), whole.flatten(2))


@pytest.mark.parametrize("attention", ["vanilla", "elu", "favor", "stabilised"])
@pytest.mark.parametrize(("vocabulary", "length"), [(3, 2), (2, 4), (7, 3)])
def test_judging_codes_agrees_with_a_full_pass_for_each(attention, vocabulary, length, pool):
    kind = dict(tf_attn="favor", favor_stabilize=True) if attention == "stabilised" else dict(tf_attn=attention)
    config = replace(BASE, y_vocab=vocabulary, y_len=length, **kind)
    model, batch = build_learner(config).eval(), episodes_of(config, pool, attach=True)
    passes = [model(batch._replace(test_y=torch.full((2, 15), task)), judge=False).loss.sum(2) for task in range(5)]
    judged, original = [], model.code_losses
    model.code_losses = lambda *args: judged.append(original(*args)) or judged[0]
    assert torch.equal(model(batch).correct, torch.stack(passes, 2).argmin(2) == batch.test_y)
    torch.testing.assert_close(judged[0], torch.stack(passes, 2))


def test_random_features_are_orthogonal_and_redrawn_on_schedule_but_not_by_a_forward_pass(pool):
    model, seen = build_learner(replace(BASE, tf_attn="favor", favor_redraw=2)), []
    omega = model.tf_layers[0].attn_layer.attn.feature_map.omega
    for step in range(1, 6):
        model.advance_features(step, tk.generator(step))
        model(episodes_of(BASE, pool))
        seen.append(omega.sum().item())
    assert seen[0] == seen[1] != seen[2] == seen[3] != seen[4]
    assert (omega[:, :4].T @ omega[:, :4]).triu(1).abs().max() < 1e-5 < omega.norm(dim=0).min()
