"""Two strategies to copy. Each takes the tensors that need an owner, and the number of ranks."""


def in_order(tensors, ranks):
    """Keep tensors whole and neighbours together: each rank takes the next equal share."""
    total, before, owners = sum(tensor.elements for tensor in tensors), 0, {}
    for tensor in tensors:
        owners[tensor.name] = (before + tensor.elements // 2) * ranks // total
        before += tensor.elements
    return owners


def cut_large(tensors, ranks):
    """Cut each tensor that is larger than a rank's share over all ranks; keep the rest in order."""
    share = sum(tensor.elements for tensor in tensors) / ranks
    owners = in_order([tensor for tensor in tensors if tensor.elements <= share], ranks)
    for tensor in tensors:
        if tensor.name not in owners:
            edges = [tensor.elements * rank // ranks for rank in range(ranks + 1)]
            owners[tensor.name] = [(edges[rank], edges[rank + 1], rank) for rank in range(ranks)]
    return owners
