"""Loads the kernels of probes.cu."""

import shutil
from pathlib import Path

import torch

from draftgram.kernels.runtime.args import Args
from draftgram.kernels.runtime.source import CSRC


def copy_sources(folder):
    """Fills `folder` with the project's C++ files and probes.cu, which includes them."""
    shutil.copytree(CSRC, folder, dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_suffix(".cu"), folder)
    return folder


def run_probe(source, module, name, values, out_size, *, blocks=1, count=None, option=0):
    """Launches a kernel of a loaded probes.cu, and returns its output."""
    out = torch.zeros(out_size, dtype=torch.int64, device=values.device)
    args = Args(source, "ProbeArgs", values.device)
    args.set(values=values, out=out, count=len(values) if count is None else count, option=option)
    module.bind(name, args)(blocks)
    return out.tolist()
