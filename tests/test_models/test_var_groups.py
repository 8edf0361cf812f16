"""VAR with four groups in a scale: what a token may see, and sampling with the cache."""

import pytest
import torch
import torch.nn.functional as F

from models.quantiser import Quantiser, VQVAEConfig
from models.var import VAR, VARConfig
from models.var_sampling import Sampling, sample

SCALES = pytest.mark.parametrize("sides", [(1, 2, 4), (2, 3, 5)])


def models_of(sides):
    sizes = dict(patch_nums=sides, vocab_size=16, z_channels=4)
    return VAR(VARConfig(3, depth=2, embed_dim=32, num_heads=2, groups=4, **sizes)).eval(), Quantiser(
        VQVAEConfig(**sizes)
    )


def turns_of(sides):
    """Even rows and columns, then odd ones, then the two mixtures. The first scale is one group."""
    order = [(0, 0), (1, 1), (0, 1), (1, 0)]
    places = [(scale, y, x) for scale, side in enumerate(sides) for y in range(side) for x in range(side)]
    return torch.tensor([4 * scale + order.index((y % 2, x % 2)) if scale else 0 for scale, y, x in places])


@SCALES
def test_changing_a_token_changes_only_the_logits_of_later_groups(sides):
    model, quantiser = models_of(sides)
    turns = turns_of(sides)
    tokens = torch.randint(16, (len(turns),))
    changed = torch.cat([tokens[None], (tokens + torch.eye(len(turns), dtype=torch.long)) % 16])
    logits = model(torch.zeros(len(changed), dtype=torch.long), model.groups.teacher_input(quantiser, changed))
    moved = (logits[1:] - logits[0]).abs().amax(2) > 1e-5
    assert torch.equal(moved, turns[:, None] < turns)


def test_a_position_reads_a_window_of_the_coarse_sum_and_of_the_earlier_codes():
    model, quantiser = models_of((1, 4))
    tokens = torch.randint(16, (1, 17))
    coarse, codes = quantiser.teacher_input(tokens), quantiser.embedding(tokens[:, 1:])
    turns = turns_of((1, 4))[1:].float()

    def windows(values):
        return F.unfold(values.mT.unflatten(2, (4, 4)), 3, padding=1).view(-1, 9, 16).permute(2, 1, 0)

    is_earlier = windows(turns[None, :, None]) < turns[:, None, None]
    expected = torch.cat([windows(coarse), windows(codes) * is_earlier], 1).flatten(1)
    torch.testing.assert_close(model.groups.teacher_input(quantiser, tokens)[0], expected)


@SCALES
@pytest.mark.parametrize("settings", [{}, {"cfg": 0, "top_p": 0.9}, {"more_smooth": True}])
def test_the_cache_changes_no_sample_and_given_tokens_are_kept(sides, settings):
    model, quantiser = models_of(sides)
    given = torch.randint(-16, 16, (3, len(turns_of(sides)))).clamp(min=-1)

    def draw(cached):
        streams = [torch.Generator().manual_seed(row) for row in range(3)]
        return sample(model, quantiser, torch.arange(3), streams, Sampling(cached=cached, **settings), given)

    torch.testing.assert_close(draw(True), draw(False), rtol=0, atol=1e-3)
    assert torch.equal(draw(True)[0][given >= 0], given[given >= 0])


@SCALES
def test_greedy_samples_are_what_a_training_pass_predicts_of_them(sides):
    model, quantiser = models_of(sides)
    labels = torch.arange(3)
    tokens, f_hat = sample(model, quantiser, labels, [torch.Generator()] * 3, Sampling(cfg=0, top_k=1))
    assert torch.equal(model(labels, model.groups.teacher_input(quantiser, tokens)).argmax(2), tokens)
    torch.testing.assert_close(f_hat, quantiser.partial_sums(tokens)[-1])
