import numpy as np
import pytest
import torch
from vectors import DEVICE

from trainkit.compression.codec import decode, encode, message_bytes, pack, unpack

WIDTHS = range(1, 9)
SHAPES = [(1, 8), (3, 24), (7, 1024), (131, 1032), (2, 2**17 + 8)]


def round_trip(blocks, bits, seed=None):
    """With a seed, the rounding is stochastic."""
    blocks, generator = blocks.to(DEVICE), None if seed is None else torch.Generator(DEVICE).manual_seed(seed)
    return decode(encode(blocks, bits, generator), bits, torch.empty_like(blocks)).cpu()


def test_three_bit_codes_make_the_documented_bytes():
    assert bytes(pack(torch.arange(8, dtype=torch.uint8)[None], 3)[0].tolist()) == bytes.fromhex("88C6FA")


@pytest.mark.parametrize("bits", WIDTHS)
def test_packing_is_a_little_endian_bit_stream(bits):
    codes = torch.randint(2**bits, (5, 72), dtype=torch.uint8)
    stream = np.unpackbits(codes.numpy()[..., None], axis=-1, count=bits, bitorder="little").reshape(5, -1)
    assert (pack(codes.to(DEVICE), bits).cpu().numpy() == np.packbits(stream, axis=-1, bitorder="little")).all()
    assert torch.equal(unpack(pack(codes, bits), bits), codes)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_error_is_within_a_unit_and_within_half_when_rounding_to_nearest(bits, shape):
    blocks = torch.randn(shape) * 10.0 ** torch.randint(-20, 10, (shape[0], 1))
    unit = (blocks.amax(1, keepdim=True) - blocks.amin(1, keepdim=True)) / (2**bits - 1)
    assert len(encode(blocks, bits)) == message_bytes(*shape, bits) < blocks.numel() * bits / 8 + 8 * shape[0] + 8
    assert ((round_trip(blocks, bits, seed=0) - blocks).abs() <= 1.001 * unit).all()
    assert ((round_trip(blocks, bits) - blocks).abs() <= 0.501 * unit).all()


def test_one_bit_sends_the_mean_of_each_side():
    blocks = torch.tensor([[0.0, 1, 2, 1, 1, 8, 10, 9]])
    torch.testing.assert_close(round_trip(blocks, 1), torch.tensor([[1.0, 1, 1, 1, 1, 9, 9, 9]]))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.0073), (4, 0.12), (3, 0.27), (2, 0.62)])
def test_the_error_on_gaussian_data_is_the_methods(bits, error):
    blocks = torch.randn(256, 1024)
    assert ((round_trip(blocks, bits) - blocks).norm() / blocks.norm()).item() == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("bits", WIDTHS)
def test_stochastic_rounding_is_unbiased(bits):
    block = torch.rand(1, 16)
    mean = round_trip(block.expand(20000, -1).contiguous(), bits, seed=1).double().mean(0)
    assert (mean - block).abs().max() < 0.02 / (2**bits - 1)


@pytest.mark.parametrize("bits", WIDTHS)
def test_constant_blocks_are_exact_and_overflow_stays_in_its_block(bits):
    blocks = torch.tensor([0.0, 3e-30, -7.1, 1, 1, 1])[:, None].repeat(1, 16)
    blocks[3:, 5] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    decoded = round_trip(blocks, bits)
    assert torch.equal(decoded[:3], blocks[:3])
    assert not decoded[3:].isfinite().any()


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_codec_runs_on_the_meta_device(bits):
    blocks = torch.empty(4, 64, device="meta")
    assert decode(encode(blocks, bits), bits, blocks).is_meta
