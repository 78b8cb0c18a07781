import pytest
import torch

from baton.kernels.kv_cache.compress_pairs.reference import compress_pairs_torch
from baton.kernels.kv_cache.compress_pairs.triton_kernel import compress_pairs_triton

WIDTH = 128


@pytest.mark.parametrize("compress", [compress_pairs_torch, compress_pairs_triton])
def test_pairs_are_pooled_across_steps_and_rollbacks(device, compress):
    torch.manual_seed(0)
    inputs, gain = 3 * torch.randn(2, 8, 2 * WIDTH, device=device), torch.randn(WIDTH, device=device)
    values, gates = inputs.double().unflatten(1, (4, 2)).chunk(2, -1)
    pooled = (gates.softmax(2) * values).sum(2)
    expected = torch.zeros(2, 8, WIDTH, device=device)
    expected[:, 1::2] = pooled / pooled.square().mean(-1, keepdim=True).sqrt() * gain

    openers = torch.full((12, 2 * WIDTH), torch.nan, device=device)
    # In the second step, position 3 follows position 2 of another sequence. The last step goes back to position 5.
    for spans in ((range(1), range(3)), (range(1, 3), range(3, 8)), (range(3, 4), range(5, 6))):
        tokens = [(sequence, position) for sequence, span in enumerate(spans) for position in span]
        sequences, positions = torch.tensor(tokens, dtype=torch.int32, device=device).T.contiguous()
        slots = 16 - 8 * sequences + positions
        latents = compress(inputs[sequences, positions], gain, 1e-20, positions, sequences, slots, openers)
        torch.testing.assert_close(latents, expected[sequences, positions])
