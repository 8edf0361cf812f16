"""Turn the compression options into a hook on a prepared model."""

from torch import Tensor, nn

from trainkit.compression.hook import Compression, quantised_allreduce
from trainkit.compression.powersgd import low_rank_allreduce
from trainkit.errors import UserError, say, say_once
from trainkit.launch.options import compression_flag
from trainkit.run.per_process import register_per_process
from trainkit.run.prepared import find_ddp
from trainkit.run.state import Run


def compress_gradients(run: Run, prepared: nn.Module) -> None:
    """Apply `--quantization-bits` or `--powersgd-rank`. `resume` calls this, unless the script has done so.

    Args:
        run: from `claim_run`.
        prepared: what `accelerator.prepare` returned for the run's model.
    """
    if run.hook_state:
        return
    options = run.options
    bits = options.quantization_bits
    ddp = find_ddp(prepared)
    if not compression_flag(options):
        if options.dist_backend == "cgx":
            say_once(
                "note: --dist-backend cgx compresses only with --quantization-bits 1 to 8; gradients are sent exactly"
            )
        return
    if ddp is None:
        say_once(f"note: one process sends no gradients, so {compression_flag(options)} changes nothing")
        return
    names: dict[Tensor, str] = {parameter: name for name, parameter in run.model.named_parameters()}
    if any(parameter not in names for parameter in ddp.parameters()):
        raise UserError("only the run's own model can have its gradients compressed: name it first in tk.resume")

    if options.powersgd_rank:
        if run.accelerator.scaler:
            raise UserError("--powersgd-rank cannot follow fp16's loss scale: give --mixed-precision bf16, or no")
        run.hook_state = Compression(names, bits, feedback=True, seed=options.seed, rank=options.powersgd_rank)
        ddp.register_comm_hook(run.hook_state, low_rank_allreduce)
        register_per_process(run, "residuals", run.hook_state, additive=True)
        say(f"gradients: PowerSGD of rank {options.powersgd_rank}")
        return

    stochastic = options.quantization_rounding == "stochastic"
    feedback = options.error_feedback == "on"
    if options.error_feedback == "auto":
        feedback = bits <= 3 and not stochastic
    run.hook_state = Compression(
        names,
        bits,
        block_size=options.quantization_bucket_size,
        stochastic=stochastic,
        feedback=feedback,
        seed=options.seed,
        scaler=run.accelerator.scaler,
    )
    ddp.register_comm_hook(run.hook_state, quantised_allreduce)
    if feedback:
        register_per_process(run, "residuals", run.hook_state, additive=True)
    say(f"gradients: {bits} bits, {options.quantization_rounding} rounding, feedback {'on' if feedback else 'off'}")
