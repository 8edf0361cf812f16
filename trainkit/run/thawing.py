"""A script may freeze, thaw or add to an optimiser in one step, which a resumed run does not take again.

So a checkpoint lists what has changed since the set-up. A parameter is known by its place among those of all models.
"""

from torch import Tensor

from trainkit.run import prepared
from trainkit.run.state import Run


def _parameters(run: Run) -> list[Tensor]:
    models = [run.model, *prepared.models(run.accelerator)]
    return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))


def note_changes(run: Run) -> None:
    """Put the changes into `run.progress`, for a checkpoint."""
    places = {parameter: place for place, parameter in enumerate(_parameters(run))}
    changed = [parameter for parameter, before in run.first_trainable.items() if parameter.requires_grad != before]
    run.progress.requires_grad = [(places[each], each.requires_grad) for each in changed if each in places]

    run.progress.added_groups = []
    optimizers = prepared.optimizers(run.accelerator)
    for number, first_count in enumerate(run.first_groups):
        for group in optimizers[number].param_groups[first_count:]:
            members = [places[each] for each in group["params"] if each in places]
            run.progress.added_groups.append((number, members))


def add_groups_again(run: Run) -> None:
    """Add the groups that the script had added by the checkpoint, which then supplies their settings and state."""
    parameters = _parameters(run)
    optimizers = prepared.optimizers(run.accelerator)
    for number, places in run.progress.added_groups:
        optimizers[number].add_param_group({"params": [parameters[each] for each in places]})


def freeze_as_before(run: Run) -> None:
    """Freeze and thaw what the script had by the checkpoint. Call it when the set-up is over."""
    parameters = _parameters(run)
    run.first_trainable = {parameter: parameter.requires_grad for parameter in parameters}
    for place, requires_grad in run.progress.requires_grad:
        parameters[place].requires_grad_(requires_grad)
