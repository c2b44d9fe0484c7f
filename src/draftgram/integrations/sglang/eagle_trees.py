"""Converts between our trees and the lists from which SGLang's EAGLE workers build theirs.

SGLang names each candidate by an index. `selected[i]` is that of node i + 1, and its group is
`selected[i] // topk`. Group 0 hangs from the root, and group g from the candidate `parent_list[g]`.
"""

from __future__ import annotations

import torch

from draftgram.kernels.tree import DraftTree


class EagleTrees:
    def __init__(self, max_requests: int, width: int, device: torch.device) -> None:
        self.topk, self.steps = width, width - 1
        """What SGLang's builder must be told, beside the lists of `encode`."""
        self._nodes = torch.arange(width, device=device)
        self._previous = self._nodes[:-1]
        self._parents = (self._nodes - 1).repeat(max_requests, 1)
        self._sizes = self._nodes.new_full((max_requests,), width)
        # The builder insists on this width, though it reads one column for each node.
        columns = max(self.topk * (self.steps - 1) + 1, width)
        self._parent_list = self._nodes.new_zeros(max_requests, columns)

    def decode(
        self,
        roots: torch.Tensor,
        drafts: torch.Tensor,
        parent_list: torch.Tensor,
        selected: torch.Tensor,
        topk: int,
        probs: torch.Tensor | None,
    ) -> DraftTree:
        """`selected` is sorted, which puts parents before their children."""
        rows = roots.shape[0]
        parents = self._parents[:rows]
        if parent_list.shape[1]:
            # The root's index is -1, so a search to the right counts the nodes up to the parent.
            wanted = parent_list.gather(1, selected // topk)
            parents[:, 1:] = torch.searchsorted(selected, wanted, right=True)
        else:
            parents[:, 1:] = 0
        return DraftTree(torch.cat((roots[:, None], drafts), 1), parents, probs, self._sizes[:rows])

    def encode(self, tree: DraftTree) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `parent_list` and `selected`, with a group for each node's children.

        SGLang has no padding, so idle nodes hang in a chain below the last. As siblings they could
        repeat a token, which its sampling would count twice.
        """
        parents = tree.parents[:, 1:]
        parents = torch.where(parents < 0, self._previous, parents)
        selected = torch.add(self._nodes[1:], parents, alpha=self.topk)
        parent_list = self._parent_list[: selected.shape[0]]
        parent_list[:, 1 : self.topk] = selected
        return parent_list, selected
