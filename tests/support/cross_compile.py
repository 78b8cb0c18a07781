"""Compiles a model's kernels for a card that is not here: python -m tests.support.cross_compile MODEL 8.9 TOKENS...

The model runs at its released widths on tensors without memory, and each launch only compiles. The most shared memory
that each kernel asks for is printed as JSON.
"""

import argparse
import itertools
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from baton.config.schema import ModelConfig, SpeculationConfig
from baton.distributed.process_group import ProcessGroup, Ranks
from baton.kernels import hardware
from baton.kernels.gemm.activations import quantise
from baton.kernels.kv_cache.parcel import BlockLayout, Run, copy_listed
from baton.kernels.moe.exchange import RoutedTokens, pack_tokens, unpack_tokens
from baton.kernels.rank_sum import rank_sum
from baton.kernels.sampling import SamplingTables, draw
from baton.models import registry
from baton.models.loading.weights import RandomWeights
from benchmarks import v41_slice
from benchmarks.formats import FORMATS
from benchmarks.slices import write_config
from tests.support.direct import DirectRunner
from tests.support.released_widths import RELEASED_WIDTHS

MULTIPROCESSORS = {(8, 9): 142, (9, 0): 132, (10, 0): 148}
META = torch.device("meta")


def _v41():
    config = v41_slice.slice_config(384, 128, 100)
    config["text_config"] |= {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 2, 1, 1, 0],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "candidate_source_layer_id": 2,
        "engram_layer_ids": [1, 2],
        "num_nextn_predict_layers": 1,
        "dspark_target_layer_ids": [3],
    }
    return config, Ranks(ProcessGroup(0, 128), 128, attention_dp=True)  # a rank with few experts loads quickly


def _released(name, **changes):
    return RELEASED_WIDTHS[name].config | changes, Ranks()


MODELS = {
    "v4.1": _v41,
    **{name: lambda name=name: _released(name) for name in RELEASED_WIDTHS if "v4.1" not in name},
    **{f"{name}-fp8-cache": lambda name=name: _released(name) for name in ("gpt-oss", "qwen3.5-moe")},
    "nvfp4-experts": lambda: _released("qwen3.5-moe", quantization_config=FORMATS["nvfp4"]),
}


class _LaidOut(Exception):
    pass


def _stop_before_llvm(stack):
    """By then Triton has checked the kernel against the card and laid out its memory, in a tenth of the time."""
    lower = CUDABackend.make_llir

    def lay_out(backend, module, *others):
        def stop(passes, *_):
            passes.run(module, "make_llir")
            raise _LaidOut(module.get_int_attr("ttg.shared"))

        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            lower(backend, module, *others)

    stack.enter_context(mock.patch.object(CUDABackend, "make_llir", lay_out))


def _pretend(stack, capability, shared):
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compile_kernel, largest, seen = triton.JITFunction._do_compile, torch.Tensor.max, set()

    def only_compile(function, key, *others):
        """Triton launches nothing when it gets no kernel back."""
        if (name := f"{function.module}.{function.__name__}", key) not in seen:
            seen.add((name, key))
            try:
                size = compile_kernel(function, key, *others).metadata.shared
            except _LaidOut as laid_out:
                (size,) = laid_out.args
            function.device_caches[0][0].clear()
            shared[name] = max(shared.get(name, 0), size)

    for owner, name, value in [
        (triton.JITFunction, "_do_compile", only_compile),
        (hardware, "capability", lambda device: capability),
        (hardware, "multiprocessors", lambda device: MULTIPROCESSORS[capability]),
        (torch.Tensor, "is_cuda", True),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.Tensor, "cpu", lambda tensor: tensor),
        (RandomWeights, "__init__", lambda weights, device: setattr(weights, "_device", device)),
        (registry, "choose_device", lambda settings, gpu: META),
        (RandomWeights, "_draw", lambda _, name, shape, dtype, *rest: torch.empty(shape, dtype=dtype, device=META)),
        # Loading asks only whether scales are close together, powers of two and equal within a tile, as released.
        (torch.Tensor, "max", lambda tensor, *axes: largest(tensor, *axes) if axes else 0),
        (torch.Tensor, "__bool__", lambda tensor: tensor.is_meta or tensor.is_nonzero()),
        (torch, "equal", lambda first, second: True),
    ]:
        stack.enter_context(mock.patch.object(owner, name, value))


def _run(loaded, sizes):
    model = loaded.model
    verified = 1 + loaded.drafts if model.cache_spec.rounds_state else 8  # snapshots hold only so many drafts
    runner = DirectRunner(model, META, sequences=1, max_length=1 << 16)
    for tokens in sizes:
        for drafting in ((), (0,))[: 2 if tokens <= verified else 1]:
            logits = model.forward(runner.batch({0: (40_000, [1] * tokens)}, drafting), runner.cache)
    if model.drafter:
        runner.draft({0: 1})
    integers = torch.empty(len(logits), model.vocab_size // 32, dtype=torch.int32, device=META)
    draw(logits, integers, SamplingTables(1, model.vocab_size, META), integers, integers)


def _run_between_ranks():
    x, ids = torch.empty(8, 5120, dtype=torch.bfloat16, device=META), torch.empty(8, 6, dtype=torch.int32, device=META)
    tokens = RoutedTokens(quantise(x), ids, ids.float())
    unpack_tokens(pack_tokens(tokens, ids[:, 0]), tokens, range(48, 96))
    rank_sum(x, x[0])
    arena = x.flatten().view(torch.uint8)
    for pitch, packing in itertools.product((256, 2048), (False, True)):
        layout, listing = BlockLayout(arena, [Run(0, 1 << 15, 0, 4096, 256, pitch)], 1 << 15), arena.view(torch.int64)
        copy_listed(layout, listing, arena, listing, packing=packing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("capability", type=lambda text: tuple(map(int, text.split("."))))
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--quick", action="store_true", help="make no machine code")
    arguments, shared = parser.parse_args(), {}
    config, ranks = MODELS[arguments.model]()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_config(Path(folder), config)
        _pretend(stack, arguments.capability, shared)
        if arguments.quick:
            _stop_before_llvm(stack)
        rows = {"attention_rows": "fp8"} if arguments.model.endswith("fp8-cache") else {}
        settings = ModelConfig(name=folder, weights="random", max_length=1 << 16, dtype="bfloat16", **rows)
        _run(registry.load_model(settings, SpeculationConfig(), ranks=ranks), arguments.tokens)
        _run_between_ranks()
    print(json.dumps(shared))


if __name__ == "__main__":
    main()
