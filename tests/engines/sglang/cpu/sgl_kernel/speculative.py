def reconstruct_indices_from_tree_mask(*arguments):
    from sglang.kernels.ops.speculative import reconstruct_tree

    reconstruct_tree.reconstruct_indices_from_tree_mask_triton(*arguments)
