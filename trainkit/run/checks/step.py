"""A step is one optimiser step on the whole batch, which follows from the step's number.

These checks watch `accelerator.backward`, the optimisers and the data loaders. A gradient is known by its identity and
its version counter, so nothing waits for the device. Only a launch's first steps, which wait anyway, also read values.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.errors import UserError
from trainkit.launch.environment import shard_count
from trainkit.run import prepared
from trainkit.run.batches import ByStep
from trainkit.run.state import Run
from trainkit.run.summaries import summary_of
from trainkit.run.timing import WARM_UP_STEPS

Marks = dict[Tensor, tuple[Any, ...]]  # by parameter, a value that changes when its gradient does

THE_STEP = """
  with accelerator.accumulate(net):  # one block for each micro-batch, with every model that trains
      accelerator.backward(loss)
      if accelerator.sync_gradients:  # the gradient is whole only now
          accelerator.clip_grad_norm_(net.parameters(), 1.0)
      optimizer.step()
      optimizer.zero_grad()"""
FREEZE = "To keep one model's loss out of another's gradients, freeze the other for it with requires_grad_(False)."


@dataclass
class _Watch:
    """What has happened in one step."""

    step: int = 0
    micro_batches: list[Any] = field(default_factory=list)  # the one in hand at each backward pass
    stepped_at: dict[Optimizer, int] = field(default_factory=dict)  # how many of those each one's last step followed
    summed: Marks = field(default_factory=dict)  # each gradient as the last backward pass to reach it left it
    updated_in: dict[Tensor, Any] = field(default_factory=dict)  # the micro-batch in hand at a parameter's update
    # The parameters whose gradients were used in any step and not cleared since, and whether more has been added.
    uncleared: dict[Tensor, bool] = field(default_factory=dict)
    loaders: set[int] = field(default_factory=set)  # the iterators that have given a batch
    depth: int = 0  # of optimisers that step inside other optimisers


@contextmanager
def watching_steps(run: Run) -> Iterator[None]:
    """Around the whole loop."""
    watch = _Watch()
    backward = run.accelerator.backward
    next_batch = _BaseDataLoaderIter.__next__

    def now() -> _Watch:
        nonlocal watch
        if watch.step != run.progress.step:
            watch = _Watch(run.progress.step, uncleared=watch.uncleared)
        return watch

    def watched_backward(loss: Tensor, **settings: Any) -> None:
        before = _marks(run)
        backward(loss, **settings)
        _after_backward(run, now(), before)

    def watched_next(iterator: Any) -> Any:
        _before_batch(now(), iterator)
        return next_batch(iterator)

    with ExitStack() as stack:
        stack.enter_context(patch.object(run.accelerator, "backward", watched_backward))
        stack.enter_context(patch.object(_BaseDataLoaderIter, "__next__", watched_next))
        stack.enter_context(register_optimizer_step_pre_hook(lambda each, *_: _before_update(run, now(), each)))
        stack.enter_context(register_optimizer_step_post_hook(lambda each, *_: _after_update(run, now(), each)))
        yield


def _is_early(run: Run) -> bool:
    return run.progress.step - run.clock.first_step <= WARM_UP_STEPS


def _marks(run: Run) -> Marks:
    """Empty when there is nothing to check: after the first steps of a run that does not accumulate."""
    if run.options.grad_accum == 1 and not _is_early(run):
        return {}
    gradients = {each: each.grad for each in prepared.optimized_parameters(run.accelerator) if each.grad is not None}
    marks: Marks = {parameter: (id(gradient), gradient._version) for parameter, gradient in gradients.items()}
    if _is_early(run) and shard_count() == 1:  # a change through `.data` shows only in the values
        summaries = zip(gradients, summary_of(gradients.values()), strict=True)
        marks = {parameter: (*marks[parameter], *values) for parameter, values in summaries}
    return marks


def _after_backward(run: Run, watch: _Watch, before: Marks) -> None:
    """`before` are the gradients as this pass found them."""
    for parameter, mark in _marks(run).items():
        found = before.get(parameter)
        if found == mark:
            continue  # this pass added nothing to it
        if run.options.grad_accum > 1:
            _check_partial_sum(run, watch, parameter, found)
        watch.summed[parameter] = mark

        was_cleared = found is None or not any(found[2:])
        if was_cleared:
            watch.uncleared.pop(parameter, None)
        elif parameter in watch.uncleared:
            watch.uncleared[parameter] = True
    watch.micro_batches.append(run.place or object())  # a script with its own batches has one pass for each


def _check_partial_sum(run: Run, watch: _Watch, parameter: Tensor, found: tuple[Any, ...] | None) -> None:
    """Of a parameter that a backward pass has just added to."""
    if watch.summed.get(parameter, found) != found:
        raise UserError(
            f"a gradient was clipped, cleared or scaled in step {watch.step} while micro-batches were still being "
            f"added to it, so --grad-accum would change the training. Write:{THE_STEP}\n{FREEZE}"
        )
    if run.place and watch.updated_in.get(parameter) is run.place:
        raise UserError(
            "a loss reaches parameters whose optimiser has stepped already. In the earlier micro-batches it was added "
            f"to what that optimiser used, so --grad-accum would change the training.\n{FREEZE}"
        )


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _before_update(run: Run, watch: _Watch, optimizer: Optimizer) -> None:
    if optimizer in prepared.optimizers(run.accelerator):
        return  # Accelerate's wrapper, which is called for every micro-batch
    watch.depth += 1
    if watch.depth > 1 or not _is_the_runs(run, optimizer):
        return

    # A further update after the loop over the micro-batches, as for a penalty on the weights, needs none of its own.
    first = watch.stepped_at.get(optimizer, 0) if run.place else 0
    seen = len(set(map(id, watch.micro_batches[first:])))
    if run.options.grad_accum > max(1, seen):
        raise UserError(
            f"the {type(optimizer).__name__} stepped after accelerator.backward had seen {seen} of the "
            f"{run.options.grad_accum} micro-batches of step {watch.step}. Write, and skip no micro-batch:{THE_STEP}"
        )
    if not _is_early(run):
        return

    gradients = {each: each.grad for each in _parameters_of(optimizer) if each.grad is not None}
    if any(map(watch.uncleared.get, gradients)):
        raise UserError(f"step {watch.step} adds to gradients that an optimiser has used already. Write:{THE_STEP}")
    if run.accelerator.num_processes > 1 and shard_count() == 1:
        run.first_gradients += summary_of(gradients.values())


def _is_the_runs(run: Run, optimizer: Optimizer) -> bool:
    """False for one that fits something short-lived, as an attack does. It stops one that should have been prepared."""
    accelerator = run.accelerator
    if optimizer in [*(each.optimizer for each in prepared.optimizers(accelerator)), *prepared.registered(accelerator)]:
        return True
    trained = {parameter for model in prepared.models(accelerator) for parameter in model.parameters()}
    if not trained.isdisjoint(_parameters_of(optimizer)):
        raise UserError(
            f"a resumed run would reset the {type(optimizer).__name__}, and it would not wait for the whole batch. "
            "Before tk.resume, write:\n  optimizer = accelerator.prepare(optimizer)"
        )
    return False


def _after_update(run: Run, watch: _Watch, optimizer: Optimizer) -> None:
    if optimizer in prepared.optimizers(run.accelerator):
        return
    watch.depth = max(0, watch.depth - 1)
    if watch.depth:
        return
    run.updated_step = watch.step
    watch.stepped_at[optimizer] = len(watch.micro_batches)
    if not watch.summed:
        return
    for parameter in _parameters_of(optimizer):
        watch.summed.pop(parameter, None)
        watch.updated_in[parameter] = run.place
        watch.uncleared[parameter] = False


def _before_batch(watch: _Watch, iterator: Any) -> None:
    """A pass that begins in this step, as an evaluation does, needs no restoring."""
    if id(iterator) in watch.loaders:
        return
    watch.loaders.add(id(iterator))
    is_restored = isinstance(iterator._dataset, ByStep) or type(iterator).__module__.startswith("torchdata")
    if iterator._num_yielded and not is_restored:
        raise UserError(
            "a DataLoader goes on from step to step, and a resumed run would start it again. Take the batches from "
            "tk.train_batches, which can also weigh the examples and add a second dataset:\n"
            "  for step, micro_batches in tk.train_batches(run, dataset, weights=weights, second=other_dataset):"
        )
