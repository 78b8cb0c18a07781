"""DeepSeek-V4.1 over one whole sequence, with dense masks and no cache. It shares no code with the served model."""

import json
import math
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch.nn import functional

FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def dequantise(tensors, name):
    values, scale = tensors[name], tensors.get(name.removesuffix(".weight") + ".scale")
    if scale is None:
        return values.float()
    if values.dtype == torch.int8:
        packed = values.view(torch.uint8).long()
        values = torch.cat([FP4_MAGNITUDES, -FP4_MAGNITUDES])[torch.stack([packed % 16, packed // 16], 2).flatten(1)]
    scale = scale.float().repeat_interleave(32, 1)
    return values.float() * (scale if len(scale) == len(values) else scale.repeat_interleave(32, 0)[: len(values)])


def best(scores, count):
    """A mask of each row's `count` best finite scores."""
    chosen = scores.topk(min(count, scores.shape[1])).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen, True) & (scores > -math.inf)


class PlainV41:
    """The `exact` variant of a golden folder, whose expected.safetensors supplies Engram's hashing constants."""

    def __init__(self, folder):
        self.config = SimpleNamespace(**json.loads((folder / "config.json").read_text())["text_config"])
        tensors = load_file(folder / "model.safetensors")
        self.weights = {name.removesuffix(".weight"): dequantise(tensors, name) for name in tensors}
        self.golden = load_file(folder / "expected.safetensors")
        self.history = {}  # by layer: the latest run's compressed rows and index keys

    def logits(self, tokens, floor=0, window_floor=0, held=0):
        """Logits from the higher floor on. No window has a row below `window_floor`, nor a decoder's below `floor`.

        Long-range rows of the first `held` positions are those of a run without floors.
        """
        config, floor = self.config, max(floor, window_floor)
        carried = SimpleNamespace(held={})
        if held:
            self.logits(tokens[:held])
            carried.held = dict(self.history)
        streams = self.weights["embed"][tokens][:, None].repeat(1, 4, 1)
        read = torch.eye(4)[[0] * len(tokens)]
        for layer in range(config.num_hidden_layers):
            name = f"layers.{layer}"
            if layer in config.engram_layer_ids:
                streams = self.engram(streams, tokens, layer)
            for part in ("attn", "ffn"):
                x = self.norm(torch.einsum("tm,tmd->td", read, streams), f"{name}.{part}_norm")
                read, write, mix = self.gates(streams, f"{name}.hc_{part}")
                if part == "attn":
                    in_decoder = layer >= config.kv_source_layer_ids[-1]
                    y = self.attention(x, layer, carried, floor if in_decoder else window_floor)
                else:
                    y = self.moe(x, f"{name}.ffn")
                streams = write[:, :, None] * y[:, None] + torch.einsum("tij,tid->tjd", mix, streams)
        return self.linear(self.norm(torch.einsum("tm,tmd->td", read, streams), "norm"), "head")[floor:]

    def linear(self, x, name):
        return x @ self.weights[name].T

    def norm(self, x, name=None):
        return functional.rms_norm(x, x.shape[-1:], name and self.weights[name], self.config.rms_norm_eps)

    def gates(self, streams, name):
        eps, scale = self.config.hc_eps, self.weights[f"{name}_scale"].repeat_interleave(torch.tensor([4, 4, 16]))
        z = self.linear(self.norm(streams.flatten(1)), f"{name}_fn") * scale + self.weights[f"{name}_base"]
        mix = z[:, 8:].reshape(-1, 4, 4).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.config.hc_sinkhorn_iters - 1):
            mix = mix / (mix.sum(axis, keepdim=True) + eps)
        return z[:, :4].sigmoid() + eps, 2 * z[:, 4:8].sigmoid(), mix

    def rotate(self, x, positions, ratio):
        config, yarn, width = self.config, self.config.rope_scaling, self.config.qk_rope_head_dim
        theta, pairs = config.compress_rope_theta if ratio else config.rope_theta, torch.arange(width // 2)
        speeds = theta ** (-2 * pairs / width)
        if ratio:
            turns = yarn["original_max_position_embeddings"] / (2 * math.pi)
            fast, slow = (width * math.log(turns / yarn[key], theta) / 2 for key in ("beta_fast", "beta_slow"))
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
            speeds = speeds.lerp(speeds / yarn["factor"], ((pairs - low) / (high - low)).clamp(0, 1))
        angles = positions.view(-1, *[1] * (x.dim() - 1)) * speeds
        turned = torch.complex(x[..., -width::2], x[..., 1 - width :: 2]) * torch.exp(1j * angles)
        return torch.cat([x[..., :-width], torch.view_as_real(turned).flatten(-2)], -1)

    def attention(self, x, layer, carried, floor):
        config, name, ratio = self.config, f"layers.{layer}.attn", self.config.compress_ratios[layer]
        at = torch.arange(len(x))
        latent = self.norm(self.linear(x, f"{name}.wq_a"), f"{name}.q_norm")
        queries = self.rotate(self.linear(latent, f"{name}.wq_b").unflatten(1, (-1, config.head_dim)), at, ratio)
        rows = self.rotate(self.norm(self.linear(x, f"{name}.wkv"), f"{name}.kv_norm"), at, ratio)
        seen = (at <= at[:, None]) & (at > at[:, None] - config.sliding_window) & (at >= floor)
        if layer in config.kv_source_layer_ids:
            carried.rows, carried.keys = self.history[layer] = self.compress(x, name, ratio)
            for fresh, held in zip(self.history[layer], carried.held.get(layer, ()), strict=False):
                fresh[: len(held)] = held
        if layer in config.index_source_layer_ids:
            carried.selected = self.select(x, latent, layer, carried)
        if ratio:
            rows, seen = torch.cat([rows, carried.rows]), torch.cat([seen, carried.selected], 1)
        scores = (queries @ rows.T / math.sqrt(config.head_dim)).masked_fill(~seen[:, None], -math.inf)
        sinks = self.weights[f"{name}.attn_sink"].expand(len(x), -1)[..., None]
        heads = self.rotate(torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ rows, -at, ratio)
        by_group = self.weights[f"{name}.wo_a"].unflatten(0, (config.o_groups, -1))
        middle = torch.einsum("tgk,gnk->tgn", heads.reshape(len(x), config.o_groups, -1), by_group)
        return self.linear(middle.flatten(1), f"{name}.wo_b")

    def compress(self, x, name, ratio):
        groups = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        shares = self.linear(groups, f"{name}.compressor.wgate").softmax(1) if ratio > 1 else 1
        latents = self.norm((shares * self.linear(groups, f"{name}.compressor.wkv")).sum(1), f"{name}.compressor.norm")
        keys = self.norm(self.linear(latents, f"{name}.indexer.wk"), f"{name}.indexer.k_norm")
        starts = torch.arange(len(groups)) * ratio
        return self.rotate(latents, starts, ratio), self.rotate(keys, starts, ratio)

    def select(self, x, latent, layer, carried):
        config, name, ratio = self.config, f"layers.{layer}.attn.indexer", self.config.compress_ratios[layer]
        at, groups = torch.arange(len(x)), torch.arange(len(carried.keys))
        queries = self.rotate(self.linear(latent, f"{name}.wq_b").unflatten(1, (config.index_n_heads, -1)), at, ratio)
        scores = torch.einsum("th,thj->tj", self.linear(x, f"{name}.weights_proj"), (queries @ carried.keys.T).relu())
        visible = (at[:, None] + 1) // ratio
        scores = scores.masked_fill(groups >= visible, -math.inf)
        if layer == config.candidate_source_layer_id:
            size = config.candidate_block_size
            blocks = torch.stack([block.amax(1) for block in scores.split(size, 1)], 1)
            blocks = blocks.scatter(1, (visible - 1) // size, math.inf)
            carried.pool = best(blocks, config.candidate_topk_blocks)[:, groups // size]
        elif layer > config.candidate_source_layer_id:
            scores = scores.masked_fill(~carried.pool, -math.inf)
        return best(scores, config.index_topk)

    def moe(self, x, name):
        config, limit = self.config, self.config.swiglu_limit
        scores = functional.softplus(self.linear(x, f"{name}.gate")).sqrt()
        shares = scores * best(scores + self.weights[f"{name}.gate.bias"], config.num_experts_per_tok)
        shares = config.routed_scaling_factor * shares / shares.sum(1, keepdim=True)

        def expert(prefix):
            gate, up = (
                self.linear(x, f"{prefix}.w1").clamp(max=limit),
                self.linear(x, f"{prefix}.w3").clamp(-limit, limit),
            )
            return self.linear(functional.silu(gate) * up, f"{prefix}.w2")

        routed = sum(shares[:, [e]] * expert(f"{name}.experts.{e}") for e in range(config.n_routed_experts))
        return routed + expert(f"{name}.shared_experts")

    def engram(self, streams, tokens, layer):
        config, name, ordinal = self.config, f"layers.{layer}.engram", self.config.engram_layer_ids.index(layer)
        multipliers, primes, offsets = (
            self.golden[f"engram/{key}"][ordinal] for key in ("multipliers", "primes", "offsets")
        )
        hashes, columns = 0, []
        for age, multiplier in enumerate(multipliers):
            shifted = ([config.engram_pad_token_id] * age + tokens)[: len(tokens)]
            hashes = hashes ^ self.golden["engram/token_map"][shifted].long() * multiplier
            if age:
                columns.append(hashes[:, None] % primes[age - 1])
        looked_up = self.weights[f"{name}.embed"][torch.cat(columns, 1) + offsets].flatten(1)
        keys, value = self.linear(looked_up, f"{name}.wkv").unflatten(1, (5, -1)).split(4, 1)
        gain = self.weights[f"{name}.q_weight"] * self.weights[f"{name}.k_weight"]
        match = (self.norm(streams) * gain * self.norm(keys)).sum(2, keepdim=True) / math.sqrt(config.hidden_size)
        return streams + (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid() * value
