#!/usr/bin/env python3
"""Round a one-shard checkpoint's projections to FP8 with block scales, as DeepSeek publishes them.

pip install ml_dtypes numpy safetensors
to_fp8.py SmolLM2-360M-Instruct smol-fp8
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import load_file, save_file

BLOCK, LARGEST = 128, 448


def main(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weights = tensors[name].astype(np.float32)
        scales = np.abs(weights) / LARGEST
        for axis, size in enumerate(weights.shape):
            scales = np.maximum.reduceat(scales, range(0, size, BLOCK), axis)
        spread = scales[np.ix_(*(np.arange(size) // BLOCK for size in weights.shape))]
        tensors[name] = (weights / spread).astype(float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales
    save_file(tensors, target / "model.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
