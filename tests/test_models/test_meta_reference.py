import pytest
import torch
from vectors import DEVICE, REFERENCE, close, read_case, ruled

from models.meta import Episodes, MetaConfig
from trainkit.tasks.meta.config import typed
from trainkit.tasks.meta.runs import build_learner

pytestmark = pytest.mark.reference_meta


@pytest.mark.parametrize("path", sorted((REFERENCE / "meta").glob("*.json")), ids=lambda path: path.stem)
def test_outputs_losses_and_gradients_match(path):
    case, given = read_case(path)
    model, tolerance = build_learner(typed(MetaConfig, case["config"])).eval().to(DEVICE), case["tolerance"]
    state = model.state_dict()
    assert [(name, list(value.shape)) for name, value in state.items()] == [
        (name, entry["shape"]) for name, entry in case["state"].items()
    ]
    for name, entry in case["state"].items():
        if entry["value"] != "sinusoid":
            state[name].copy_(ruled(name, entry["shape"]) if entry["value"] == "rule" else given[f"state/{name}"])

    weight = case["config"].get("attn_loss", 0)
    outcome = model(Episodes(*map(given.get, Episodes._fields)), **({"attn_loss": True} if weight else {}))
    for name, ours in outcome._asdict().items():
        assert (ours is not None) == (name in given), name
        if name in given:
            close(ours, given[name], tolerance["atol"], tolerance["rtol"])

    objective = outcome.loss.mean() + (weight * outcome.attn_losses.sum() if weight else 0)
    assert objective.item() == pytest.approx(case["expected"]["objective"], tolerance["rtol"], tolerance["atol"])
    objective.backward()
    norms = [parameter.grad.norm() for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
    close(torch.stack(norms), given["grad_norms"].float(), tolerance["grad_atol"], tolerance["grad_rtol"])
