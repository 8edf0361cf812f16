"""A reported score is that of the saved weights, on each example once."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from accelerate import Accelerator
from accelerate.utils import DynamoBackend, gather_object
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainkit.errors import UserError
from trainkit.run import prepared
from trainkit.run.state import Run
from trainkit.run.summaries import first_difference, summary_of

TOLERANCE = 1e-4  # relative. Swapping weights out and back in may round them


def saved_model(run: Run) -> nn.Module:
    return run.model if run.model_to_save is None else run.model_to_save


def _saved_weights(run: Run) -> dict[str, Tensor]:
    state = saved_model(run).state_dict()
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and value.is_floating_point()}


def note_scored_weights(run: Run) -> None:
    run.progress.scored_weights = summary_of(_saved_weights(run).values())
    run.weights_noted_at = run.progress.step


@contextmanager
def watching_evaluation(run: Run) -> Iterator[None]:
    """Around one pass over evaluation batches. It notes the weights, and whether the saved model was called."""
    is_first = run.weights_noted_at is None  # once in a launch is enough
    if run.weights_noted_at != run.progress.step:
        run.called_saved_model = not is_first or run.accelerator.state.dynamo_plugin.backend != DynamoBackend.NO
    note_scored_weights(run)
    with ExitStack() as stack:
        if not run.called_saved_model:  # a compiled model would skip these hooks
            for module in saved_model(run).modules():
                hook = module.register_forward_pre_hook(lambda *_: setattr(run, "called_saved_model", True))
                stack.enter_context(hook)
        yield


def check_scores(run: Run, scores: Mapping[str, Any]) -> None:
    """Waits for all processes."""
    if run.weights_noted_at != run.progress.step:  # the script did not use `stoppable`
        note_scored_weights(run)
    elif not run.called_saved_model:
        raise UserError(
            "the evaluation never called the model that the run saves, so its scores are another's. Name the one that "
            "you score, before tk.resume:\n  accelerator.register_for_checkpointing(ema)\n  run.model_to_save = ema"
        )

    numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    main, *others = gather_object([numbers])
    for theirs in others:
        for name, value in main.items():
            if not math.isclose(value, theirs.get(name, math.inf), rel_tol=TOLERANCE, abs_tol=1e-9):
                raise UserError(
                    f"the processes have different values for {name}, so each has scored a part of the examples. "
                    "Inside the loop over the batches, write:\n  rows = accelerator.gather_for_metrics(rows)"
                )


def check_scored_weights(run: Run) -> None:
    """Before the model is published with the last scores. Waits for all processes if it is sharded."""
    scored = run.progress.scored_weights
    if not scored or run.progress.scored_step != run.progress.step:
        return
    weights = _saved_weights(run)
    place = first_difference(scored, summary_of(weights.values()), TOLERANCE)
    if place is not None:
        raise UserError(
            f"{list(weights)[place]} has changed since the evaluation began, so the saved model would not have the "
            "reported scores.\nEvaluate in eval mode. If the weights are switched for it, as by a schedule-free "
            "optimiser's eval() or an average's copy_to(), call tk.log_and_keep_best before you switch back, and "
            "switch again before tk.finish_run."
        )


@contextmanager
def watching_gathers(accelerator: Accelerator) -> Iterator[None]:
    """Around the whole loop. `gather_for_metrics` goes wrong in two ways, and only on several processes."""
    gather = accelerator.gather_for_metrics

    def checked(rows: Any, use_gather_object: bool = False) -> Any:
        kinds = {isinstance(each, Tensor) for each in tree_leaves(rows)}
        if len(kinds) > 1 and not use_gather_object and not isinstance(rows, list):
            raise UserError(
                "gather_for_metrics cannot gather tensors together with other values. Give a list, such as one of "
                "file names, a call of its own:\n  names = accelerator.gather_for_metrics(names)"
            )
        gathered = gather(rows, use_gather_object)
        lengths = {len(gathered)} if False in kinds else {len(each) for each in tree_leaves(gathered) if each.ndim}
        if not accelerator.gradient_state.end_of_dataloader and lengths & _padded_lengths(accelerator):
            raise UserError(
                "gather_for_metrics was called after the loop over the batches, so it kept the repeats that fill the "
                "last batch. Call it inside that loop, on each batch's rows"
            )
        return gathered

    with ExitStack() as stack:
        if accelerator.num_processes > 1:
            stack.enter_context(patch.object(accelerator, "gather_for_metrics", checked))
        yield


def _padded_lengths(accelerator: Accelerator) -> set[int]:
    """The rows of a whole pass over each loader that has just made one, if its last batch was filled with repeats."""
    finished = [loader for loader in prepared.loaders(accelerator) if loader.end_of_dataloader and loader.remainder > 0]
    if accelerator.gradient_state.in_dataloader:
        return set()
    return {len(loader) * loader.total_batch_size for loader in finished}
