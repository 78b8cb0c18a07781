"""Converts a V4.1 checkpoint's routed experts to NVFP4, keeping every value."""

import json
import re

import torch
from safetensors.torch import load_file, save_file


def convert_to_nvfp4(folder):
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name[:-6] for name in tensors if re.fullmatch(r"layers\..+\.experts\..+\.scale", name)]:
        scales = tensors.pop(f"{name}.scale").float().repeat_interleave(2, 1)
        factor = scales.max() / 256
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].view(torch.uint8)
        tensors[f"{name}.weight_scale"] = (scales / factor).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale_2"] = factor.view(1) if name.endswith("w2") else factor  # scalars come both ways
        tensors[f"{name}.input_scale"] = torch.tensor(0.01)
    config["quantization_config"] |= {"moe_quant_algo": "NVFP4", "group_size": 16, "ignore": ["mtp.*", "head"]}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
