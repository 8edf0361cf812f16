"""Reading the reference vectors in tests/reference."""

import json
import math
import os
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

REFERENCE = Path(__file__).parent / "reference"
DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # make gpu-check sets it, for the vectors and the codec
torch.backends.cudnn.allow_tf32 = False  # the vectors are true float32


def read_case(path):
    """The settings in the JSON file at `path`, and the tensors beside it."""
    return json.loads(path.read_text()), load_file(path.with_suffix(".safetensors"), device=DEVICE)


def ruled(name, shape):
    """The vectors store no weights: each follows from its name."""
    x = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    x = x / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 1 + 0.1 * x if name.endswith("weight") else 0.1 * x
    return torch.tensor(x, dtype=torch.float32)


def close(ours, reference, atol, rtol=0.0):
    torch.testing.assert_close(ours, reference, atol=atol, rtol=rtol, check_device=False)
