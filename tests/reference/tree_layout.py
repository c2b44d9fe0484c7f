"""A tree's layouts, for one row at a time, from lists."""


def checked_parents(parents, size):
    return [p if i < size and 0 <= p < i else -1 for i, p in enumerate(parents)]


def path_to_root(parents, node):
    return [] if node < 0 else [node, *path_to_root(parents, parents[node])]


def mask(parents, size, length=0):
    parents = checked_parents(parents, size)
    paths = [path_to_root(parents, node) for node in range(len(parents))]
    return [[True] * length + [other in path for other in range(len(parents))] for path in paths]


def positions(parents, size, length=0):
    parents = checked_parents(parents, size)
    return [length + len(path_to_root(parents, node)) - 1 for node in range(len(parents))]


def links(parents, size):
    """Each node's first child, and each node's next sibling."""
    parents = checked_parents(parents, size)

    def child_after(parent, node):
        later = (i for i in range(node + 1, len(parents)) if parents[i] == parent >= 0)
        return next(later, -1)

    return (
        [child_after(node, node) for node in range(len(parents))],
        [child_after(parent, node) for node, parent in enumerate(parents)],
    )
