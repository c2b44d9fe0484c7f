"""Every specialisation that the tree layouts' launchers can pick: one for each kernel."""

import torch

from draftgram.kernels.triton import tree_layout


def launches() -> None:
    # The second round differs in every size, stride, alignment and dtype, and must add nothing.
    for batch, width, dtype, skip in [(1, 1, torch.int32, 0), (3, 16, torch.int64, 1)]:

        def zeros(*shape, dtype=dtype, skip=skip):
            return torch.zeros(skip + torch.Size(shape).numel(), dtype=dtype)[skip:].view(shape)

        parents, sizes = zeros(batch, width), zeros(batch)
        lengths = zeros(batch) if skip else None
        outputs = [zeros(batch, width, dtype=torch.int64) for _ in range(3)]
        tree_layout.write_mask(parents, sizes, lengths, zeros(batch, width**2, dtype=torch.bool))
        tree_layout.write_positions(parents, sizes, lengths, outputs[0])
        tree_layout.write_links(parents, sizes, *outputs)
