"""Turn the quantisation options into a hook on a prepared model."""

from torch import Tensor, nn

from trainkit.allreduce.hook import Compression, quantised_allreduce
from trainkit.errors import UserError, say
from trainkit.launch.job import find_ddp
from trainkit.run.state import Run


def compress_gradients(run: Run, prepared: nn.Module) -> None:
    """Send gradients in `--quantization-bits` bits. Call it after `prepare` and before `resume`."""
    run.asked_to_compress = True
    options = run.options
    bits = options.quantization_bits
    ddp = find_ddp(prepared)
    if bits == 32:
        if options.dist_backend == "cgx":
            say("note: --dist-backend cgx compresses only with --quantization-bits 1 to 8; gradients are sent exactly")
        return
    if ddp is None:
        say("note: one process sends no gradients, so --quantization-bits changes nothing")
        return
    names: dict[Tensor, str] = {parameter: name for name, parameter in run.model.named_parameters()}
    if any(parameter not in names for parameter in ddp.parameters()):
        raise UserError("tk.compress_gradients takes only the model that tk.start_run was given: drop the other call")

    stochastic = options.quantization_rounding == "stochastic"
    feedback = options.error_feedback == "on"
    if options.error_feedback == "auto":
        feedback = bits <= 3 and not stochastic
    run.compression = Compression(
        names,
        bits,
        block_size=options.quantization_bucket_size,
        stochastic=stochastic,
        feedback=feedback,
        seed=options.seed,
        scaler=run.accelerator.scaler,
    )
    ddp.register_comm_hook(run.compression, quantised_allreduce)
    say(f"gradients: {bits} bits, {options.quantization_rounding} rounding, feedback {'on' if feedback else 'off'}")
