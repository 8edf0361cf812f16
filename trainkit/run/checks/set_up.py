"""A checkpoint holds all that training uses. These checks stop a script before its first step if it would not."""

import json

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainkit.errors import UserError, blame
from trainkit.launch.environment import shard_count
from trainkit.run import prepared
from trainkit.run.state import Run
from trainkit.store.weights import config_of, is_sharded, save_model


def count_checkpointed(run: Run) -> int:
    return len(prepared.checkpointed(run.accelerator)) + len(run.per_process) + (run.hook_state is not None)


def check_set_up(run: Run) -> None:
    """Stop an edited script that leaves out a call on which the promises rest."""
    if shard_count() > 1:
        _check_sharding(run)
    if run.save_model is save_model:
        with blame("the model's config cannot be saved as config.json", TypeError):
            json.dumps(config_of(run.model))
    if run.restored is None:
        raise UserError("every launch would start at step 1: call tk.resume(run, net) before the loop")
    if run.restored != count_checkpointed(run):
        raise UserError(
            "a resumed run would reset what was prepared or registered after tk.resume: call tk.resume last"
        )
    check_all_is_checkpointed(run)


def _check_sharding(run: Run) -> None:
    if not is_sharded(run.model):
        raise UserError("the launch config asks for FSDP, and the script does not call tk.shard on its model")
    check_nothing_else_is_sharded(run)
    live = {parameter for model in prepared.models(run.accelerator) for parameter in model.parameters()}
    if not live.issuperset(prepared.optimized_parameters(run.accelerator)):
        raise UserError("an optimiser was built before tk.shard, so it would train nothing: build it after that call")


def check_nothing_else_is_sharded(run: Run) -> None:
    """Of such state, only the main process's part would be saved."""
    states = [run.state, *(each.state_dict() for each in prepared.registered_objects(run.accelerator))]
    if any(is_sharded(each) for each in tree_leaves(states)):
        raise UserError(
            "run.state or a registered object holds sharded tensors: keep them in a copy.deepcopy of the model, "
            "and give that to accelerator.register_for_checkpointing"
        )


def check_all_is_checkpointed(run: Run) -> None:
    """Every parameter that an optimiser trains, and the model that is published."""
    accelerator = run.accelerator
    in_modules = set(nn.ModuleList(prepared.checkpointed_modules(accelerator)).parameters())
    other_states = [each.state_dict() for each in prepared.registered_objects(accelerator)]
    other_memory = {each.data_ptr() for each in tree_leaves(other_states) if isinstance(each, Tensor)}

    def is_saved(parameter: Tensor) -> bool:
        return parameter in in_modules or parameter.data_ptr() in other_memory

    for parameter in prepared.optimized_parameters(accelerator):
        if not is_saved(parameter):
            raise UserError(
                f"an optimiser trains a parameter of shape {tuple(parameter.shape)} that no checkpoint would hold, so "
                "a resume would reset it.\nKeep it in the model, or prepare the module that has it:\n"
                "  criterion = accelerator.prepare(criterion)\n  tk.resume(run, net, criterion)"
            )
    if run.model_to_save is not None and not all(map(is_saved, run.model_to_save.parameters())):
        raise UserError(
            "no checkpoint would hold run.model_to_save, so a resume would reset it. Before tk.resume, write:\n"
            "  accelerator.register_for_checkpointing(run.model_to_save)"
        )
