import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.deltanet import ChannelGates, Convolution, Heads, Step
from baton.kernels.deltanet.convolution.reference import convolve_torch
from baton.kernels.deltanet.convolution.triton_kernel import convolve_triton
from baton.kernels.deltanet.rule.reference import delta_rule_torch
from baton.kernels.deltanet.rule.triton_kernel import delta_rule_triton

TORCH, TRITON = (convolve_torch, delta_rule_torch), (convolve_triton, delta_rule_triton)
SMALL, RELEASED = Heads(1, 2, 16, 32), Heads(16, 32, 128, 128)
KDA, RELEASED_KDA = Heads(2, 2, 32, 32), Heads(64, 64, 128, 128)
TAPS = 4
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}  # as a share of the largest value


class Layer:
    """One layer's pool, of scattered blocks that hold NaN, and the inputs of a few sequences.

    With `kda`, a dictionary that holds the floor, there is an input for the decay of each key channel.
    """

    def __init__(
        self, device, dtype, heads=SMALL, *, block_tokens=8, drafts=0, length=96, state_dtype=torch.float32, kda=None
    ):
        torch.manual_seed(0)
        self.device, self.heads, self.block_tokens, self.drafts = device, heads, block_tokens, drafts
        self.kda, decays = kda, heads.value_count * (heads.key_dim if kda else 1)
        self.width = heads.channels + heads.value_count + decays
        self.inputs = torch.randn(4, length, self.width + 16).to(device, dtype)[..., : self.width]
        taps, rates = torch.randn(TAPS, heads.channels) / 2, (-4 * torch.rand(heads.value_count)).exp()
        self.weights = Convolution(heads, taps.to(device, dtype), rates.to(device), torch.randn_like(rates).to(device))
        if kda:  # channels range from forgetting at once to hardly at all
            self.decay = rates.to(device) + 1, torch.linspace(-9, 9, heads.key_dim).repeat(heads.value_count).to(device)
            self.weights = Convolution(*self.weights[:2])
        width = -(-length // block_tokens)
        self.table = (1 + torch.randperm(4 * width)).view(4, width).to(device, torch.int32)
        blocks, state = 1 + 4 * width, (heads.value_count, heads.key_dim, heads.value_dim)
        self.states = torch.full((blocks, *state), math.nan, dtype=state_dtype, device=device)
        self.recent = torch.full((blocks, TAPS - 1 + drafts, self.width), math.nan, dtype=dtype, device=device)
        self.reached = torch.full((blocks, 1), -1, dtype=torch.int32, device=device) if drafts else None

    def run(self, form, spans, speculative=False):
        """`spans` is each sequence's (start, stop). `speculative` is the sequences with drafts, or True for all."""
        sizes = [stop - start for start, stop in spans]
        rows = [row for row, size in enumerate(sizes) for _ in range(size)]
        columns = rows, [place for span in spans for place in range(*span)], [0, *itertools.accumulate(sizes)]
        rows, positions, starts = (torch.tensor(each, dtype=torch.int32, device=self.device) for each in columns)
        layout = self.block_tokens, self.drafts, self.reached, self.inputs.dtype
        drafting = range(len(spans)) if speculative is True else speculative or ()
        depths = rows.new_tensor([i * (row in drafting) for row, size in enumerate(sizes) for i in range(size)])
        step = Step(self.table, rows, positions, starts, depths if drafting else None, speculative is True, *layout)
        projected = F.pad(self.inputs[rows, positions], (0, 16), value=math.nan)[:, : self.width]
        mixed, gates = form[0](projected, self.weights, self.recent, step)
        if self.kda:
            strengths, decays = gates.tensor_split([self.heads.value_count], 1)
            gates = ChannelGates(strengths, decays.contiguous(), *self.decay, **self.kda)
        return form[1](mixed, gates, self.heads, self.states, step)

    def plain_reads(self, row):
        """The definition, token by token in float64."""
        heads, inputs, weights = self.heads, self.inputs[row].double(), self.weights
        windows = F.pad(inputs[:, : heads.channels], (0, 0, TAPS - 1, 0)).unfold(0, TAPS, 1)
        width = heads.key_count * heads.key_dim
        query, key, value = F.silu((windows * weights.taps.T).sum(2)).tensor_split([width, 2 * width], 1)
        query, key = (
            each.unflatten(1, (heads.key_count, -1)).repeat_interleave(heads.value_count // heads.key_count, 1)
            for each in (query, key)
        )
        query, key = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (query, key))
        strength, decay = inputs[:, heads.channels :].tensor_split([heads.value_count], 1)
        rate, bias = self.decay if self.kda else weights[2:]
        rate, shifted = rate[:, None], (decay + bias).unflatten(1, (heads.value_count, -1))
        floor = self.kda and self.kda["floor"]
        decay = (floor * (rate * shifted).sigmoid() if floor else -rate * F.softplus(shifted)).exp()
        strength = strength.sigmoid()
        state, reads = inputs.new_zeros(self.states.shape[1:]), []
        for q, k, v, b, d in zip(query, key, value.unflatten(1, (heads.value_count, -1)), strength, decay, strict=True):
            state = state * d[:, :, None]
            state = state + k[:, :, None] * (b[:, None] * (v - (k[:, :, None] * state).sum(1)))[:, None]
            reads.append((q[:, :, None] * state).sum(1) / heads.key_dim**0.5)
        return torch.stack(reads)


def assert_near(actual, expected, dtype):
    tolerance = TOLERANCE[dtype] * expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=0, equal_nan=True)


def assert_both_forms_follow_the_definition(steps, device, dtype, *layout, alike=False, **options):
    reference, kernel = (Layer(device, dtype, *layout, **options) for _ in range(2))
    if alike:  # nearly equal keys, written at full strength and never forgotten
        for layer in (reference, kernel):
            layer.inputs[:] = layer.inputs[:, :1] + layer.inputs / 20
            layer.inputs[..., layer.heads.channels :] = torch.tensor([9, -9]).repeat_interleave(layer.heads.value_count)
    plain = [reference.plain_reads(row) for row in range(len(steps[0][0]))]
    for spans, speculative in steps:
        expected = torch.cat([reads[slice(*span)] for reads, span in zip(plain, spans, strict=True)])
        assert_near(reference.run(TORCH, spans, speculative), expected, dtype)
        assert_near(kernel.run(TRITON, spans, speculative), expected, dtype)
        assert_near(kernel.states, reference.states, dtype)
        torch.testing.assert_close(kernel.recent, reference.recent, atol=0, rtol=0, equal_nan=True)
        assert not reference.drafts or torch.equal(kernel.reached, reference.reached)


@pytest.mark.parametrize(
    ("dtype", "block_tokens"), [(torch.float32, 8), (torch.float32, 32), (torch.float16, 128)], ids=str
)
def test_mixed_steps(device, dtype, block_tokens):
    edge = block_tokens
    steps = [
        [(0, edge - 1), (0, 1), (0, edge), (0, 0)],
        [(edge - 1, edge + 1), (1, 3), (edge, edge + 1), (0, 0)],
        [(edge + 1, edge + 2), (3, 38), (edge + 1, edge + 1), (0, 1)],
    ]
    steps = [(spans, False) for spans in steps]
    assert_both_forms_follow_the_definition(steps, device, dtype, block_tokens=block_tokens, length=edge + 40)


def test_rollback_across_blocks(device):
    steps = [
        ([(0, 6), (0, 7), (0, 0)], False),
        ([(6, 10), (7, 11), (0, 4)], True),
        ([(10, 12), (8, 12), (3, 3)], True),
        ([(11, 12), (12, 19), (4, 9)], False),
        ([(12, 16), (19, 20), (9, 9)], True),
        ([(16, 18), (20, 20), (9, 9)], False),
    ]
    assert_both_forms_follow_the_definition(steps, device, torch.float32, drafts=3, length=24)


def test_drafts_beside_prompt_chunks(device):
    steps = [
        ([(0, 6), (0, 7), (0, 0), (0, 0)], False),
        ([(6, 10), (7, 11), (0, 4), (0, 0)], {0, 1}),
        ([(7, 11), (11, 11), (4, 7), (0, 37)], {0}),
        ([(10, 13), (9, 12), (7, 11), (37, 37)], {1, 2}),
        ([(13, 14), (10, 11), (11, 12), (37, 38)], True),
    ]
    assert_both_forms_follow_the_definition(steps, device, torch.float32, drafts=3, length=40)


@pytest.mark.parametrize(
    ("dtype", "block_tokens", "floor"), [(torch.float32, 8, None), (torch.float16, 64, -5.0)], ids=str
)
def test_decay_by_channel(device, dtype, block_tokens, floor):
    edge = block_tokens
    steps = [
        ([(0, edge - 2), (0, 1)], False),
        ([(edge - 2, edge + 2), (1, 4)], True),
        ([(edge + 1, edge + 3), (3, 25)], {0}),
    ]
    options = {"block_tokens": block_tokens, "drafts": 3, "length": edge + 20, "kda": {"floor": floor}}
    assert_both_forms_follow_the_definition(steps, device, dtype, KDA, **options)


def test_a_sequences_bits_by_channel_do_not_depend_on_the_others(device):
    layout = (torch.bfloat16, RELEASED_KDA) if device.type == "cuda" else (torch.float32, Heads(1, 1, 16, 16))
    alone, among = (Layer(device, *layout, block_tokens=64, length=40, kda={"floor": -5.0}) for _ in range(2))
    assert torch.equal(alone.run(TRITON, [(0, 20)]), among.run(TRITON, [(0, 20), (0, 1), (0, 17)])[:20])
    assert torch.equal(alone.run(TRITON, [(20, 21)], True), among.run(TRITON, [(20, 21), (1, 9)])[:1])


def test_alike_keys_do_not_cancel(device):
    assert_both_forms_follow_the_definition([([(0, 64)], False)], device, torch.float16, block_tokens=64, alike=True)


@pytest.mark.parametrize("form", [TORCH, TRITON], ids=["torch", "triton"])
@pytest.mark.parametrize("state_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_narrow_pool_equals_up_casting_and_down_casting(device, form, state_dtype):
    on_gpu = device.type == "cuda"
    if form is TRITON and state_dtype == torch.bfloat16 and not on_gpu:
        pytest.skip("the interpreter truncates to bfloat16")
    layout = (torch.bfloat16, RELEASED) if on_gpu else (torch.float32, SMALL)
    native, widened = (Layer(device, *layout, drafts=2, length=24, state_dtype=state_dtype) for _ in range(2))
    # One chunk or one token a step, since the state is also rounded between those.
    for spans, speculative in [([(0, 7), (0, 1)], False), ([(7, 8), (1, 2)], True), ([(8, 16), (2, 3)], False)]:
        widened.states = widened.states.float()
        assert torch.equal(native.run(form, spans, speculative), widened.run(form, spans, speculative))
        widened.states = widened.states.to(state_dtype)
        torch.testing.assert_close(native.states, widened.states, atol=0, rtol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "drafts", "kda"),
    [
        (torch.bfloat16, RELEASED, 0, None),
        (torch.bfloat16, Heads(16, 48, 128, 128), 7, None),
        (torch.float32, RELEASED, 3, None),
        (torch.bfloat16, Heads(2, 6, 128, 128), 3, None),
        (torch.bfloat16, Heads(16, 16, 128, 128), 3, {"floor": -5.0}),
        (torch.float32, Heads(8, 8, 128, 128), 0, {"floor": None}),
    ],
    ids=str,
)
def test_released_shapes(device, dtype, heads, drafts, kda):
    last = 1 + drafts
    steps = [
        ([(0, 700), (0, 255), (0, 1), (0, 65)], False),
        ([(700, 700 + last), (255, 255 + last), (1, 2), (65, 65 + last)], True),
        ([(700 + last, 701 + last), (256, 257), (2, 3), (65 + last, 66 + last)], True),
        ([(701 + last, 702 + last), (257, 800), (3, 4), (66 + last, 600)], False),
        ([(702 + last, 702 + 2 * last), (800, 800), (4, 4 + last), (600, 790)], {0, 2}),
    ]
    assert_both_forms_follow_the_definition(
        steps, device, dtype, heads, block_tokens=256, drafts=drafts, length=800, kda=kda
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kda", [None, {"floor": -5.0}])
def test_a_tokens_bits_depend_neither_on_drafts_nor_on_whole_chunks_nor_on_its_batch(device, kda):
    def reads(steps):
        layer = Layer(
            device,
            torch.bfloat16,
            RELEASED,
            block_tokens=128,
            drafts=3,
            length=340,
            state_dtype=torch.bfloat16,
            kda=kda,
        )
        by_position = {}
        for spans, speculative in steps:
            by_position |= dict(zip(range(*spans[0]), layer.run(TRITON, spans, speculative), strict=False))
        return torch.stack([by_position[position] for position in range(306)])

    alone = reads([([(0, 300)], False), *(([(at, at + 1)], True) for at in range(300, 306))])
    prompts = [([(0, 64), (0, 9)], False), ([(64, 256), (9, 10)], False), ([(256, 300), (10, 200)], False)]
    assert torch.equal(reads([*prompts, ([(300, 304), (200, 250)], [0]), ([(303, 307), (250, 252)], True)]), alone)
