"""Logistic regression by L-BFGS, on the features' device. Its objective is scikit-learn's.

Axes: n examples, d features, k classes.
"""

import torch
from torch import Tensor

__all__ = ["fit_logistic"]

ROWS = 2048  # at a time, which bounds the memory of the logits


@torch.no_grad()
def fit_logistic(
    features: Tensor,
    labels: Tensor,
    classes: int,
    penalty: float,
    has_bias: bool = True,
    balanced: bool = False,
    iterations: int = 1000,
    tolerance: float = 1e-8,
) -> tuple[Tensor, Tensor]:
    """Return the (k, d) weight and the (k,) bias. A class without examples gets no weight, and a very low bias.

    Args:
        features: (n, d), which should be centred and scaled.
        labels: (n,) classes.
        classes: k.
        penalty: the factor on half the squared weights, against the summed loss. It is 1 / C.
        has_bias: false leaves the bias at zero.
        balanced: weigh the examples so that every class counts the same.
        iterations: the most that L-BFGS may take.
        tolerance: it ends once a step gains less than this in the mean loss.
    """
    present, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    shares = torch.full((len(labels),), 1 / len(labels), device=features.device)
    if balanced:
        shares = 1 / (len(present) * counts[labels])
    decay = penalty / len(labels)
    if len(present) == 2:  # scikit-learn fits one logit, which is the difference of these two
        decay *= 2

    # L-BFGS works on whitened weights, in which the loss is about equally curved in all directions at the start.
    some = features[:: 1 + len(features) // (2 * features.shape[1] + ROWS)].cpu().double()
    variances, axes = torch.linalg.eigh(some.T @ some / len(some))
    whitening = (axes / (variances.clamp(min=0) / len(present) + decay).sqrt()).T.to(features)  # (d, d)
    bias_scale = len(present) ** 0.5 * has_bias
    whitened = features.new_zeros(len(present), features.shape[1])
    scaled_bias = features.new_zeros(len(present))

    def loss_and_gradients() -> float:
        weight = whitened @ whitening
        bias = bias_scale * scaled_bias
        loss = decay / 2 * weight.square().sum(1).cpu().double().sum()
        weight_gradient = decay * weight
        bias_gradient = torch.zeros_like(bias)
        for inputs, targets, share in zip(features.split(ROWS), labels.split(ROWS), shares.split(ROWS), strict=True):
            rows = torch.arange(len(inputs), device=inputs.device)
            log_chances = torch.addmm(bias, inputs, weight.T).log_softmax(1)  # (n, k)
            loss -= (share * log_chances[rows, targets]).cpu().double().sum()
            slopes = log_chances.exp_()  # the loss's, by the logits
            slopes[rows, targets] -= 1
            slopes *= share[:, None]
            weight_gradient.addmm_(slopes.T, inputs)
            bias_gradient += slopes.sum(0)
        whitened.grad = weight_gradient @ whitening.T
        scaled_bias.grad = bias_scale * bias_gradient
        return loss.item()

    settings: dict = dict(max_iter=iterations, tolerance_change=tolerance, history_size=10)
    torch.optim.LBFGS([whitened, scaled_bias], line_search_fn="strong_wolfe", **settings).step(loss_and_gradients)

    weight = features.new_zeros(classes, features.shape[1]).index_copy(0, present, whitened @ whitening)
    return weight, features.new_full((classes,), -30.0).index_copy(0, present, bias_scale * scaled_bias)
