"""A script may freeze, thaw or add to an optimiser in one step, which a resumed run does not take again.

So a checkpoint lists what has changed since the set-up. A parameter is known by its place among those of all models.
"""

from torch import Tensor

from trainkit.run.state import Run


def _parameters(run: Run) -> list[Tensor]:
    models = [run.model, *run.accelerator._models]
    return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))


def note_changes(run: Run) -> None:
    places = {parameter: place for place, parameter in enumerate(_parameters(run))}
    changed = [parameter for parameter, before in run.first_trainable.items() if parameter.requires_grad != before]
    run.progress.requires_grad = [(places[each], each.requires_grad) for each in changed if each in places]
    run.progress.added_groups = [
        (number, [places[each] for each in group["params"] if each in places])
        for number, count in enumerate(run.first_groups)
        for group in run.accelerator._optimizers[number].param_groups[count:]
    ]


def add_groups_again(run: Run) -> None:
    """Their settings and state then come from the checkpoint."""
    parameters = _parameters(run)
    for number, places in run.progress.added_groups:
        run.accelerator._optimizers[number].add_param_group({"params": [parameters[each] for each in places]})


def freeze_as_before(run: Run) -> None:
    """Call it when the set-up is over."""
    parameters = _parameters(run)
    run.first_trainable = {parameter: parameter.requires_grad for parameter in parameters}
    for place, requires_grad in run.progress.requires_grad:
        parameters[place].requires_grad_(requires_grad)
