"""The fuzzer's rules for sorts, scans, sizes as numbers, and writes."""

import torch

from fuzz.graphs import Graph, Tensor, varies


def sort(g: Graph, x: Tensor) -> str:
    """Positions come only from a leaf, whose ties rounding cannot break."""
    dim, pick = g.dim(x), g.random.choice
    if g.random.random() < 0.3:
        keys, descending = g.leaf(*x.shape), pick([True, False])
        order = f"{keys}.round().argsort(dim={dim}, descending={descending}, stable=True)"
        return f"{x}.gather({dim}, {order})"
    return pick(
        [
            f"{x}.sort({dim}, descending={pick([True, False])}).values",
            f"{x}.flatten().sort().values",
            f"{x}.topk({pick([1, 2, 5])}, {dim}, largest={pick([True, False])}).values",
            f"{x}.flatten().topk({pick([1, 3])}).values",
            f"{x}.kthvalue({pick([1, 2])}, {dim}).values",
            f"{x}.median({dim}).values",
            f"{x} - {x}.median()",
        ]
    )


def scan(g: Graph, x: Tensor) -> str:
    dim = g.dim(x)
    return g.random.choice(
        [
            f"{x}.flatten().cumsum(0) / 8",
            f"{x}.tanh().cumprod({dim})",
            f"{x}.cummax({dim}).values",
            f"{x}.flatten().cummin(0).values",
            f"{x}.diff(dim={dim})",
        ]
    )


def size_as_a_number(g: Graph, x: Tensor) -> str:
    dim = g.dim(x)
    n = f"{x}.shape[{dim}]"
    return g.random.choice(
        [
            f"{x}.sum({dim}) / max({n}, 1)",
            f"{x} + int({n} > 1)",
            f"(-{x} if {n} - 1 else {x} + 1)",
            f"({x}.mean({dim}) if {n} != 0 else {x}.sum({dim}))",
            f"{x} + {n} % 3 + {x}.numel() ** -0.5",
            f"{x}.narrow({dim}, 0, min({n}, 3))",
            f"{x}.movedim({dim}, -1) + torch.arange({n}).cos().to({x}.dtype)",
        ]
    )


def write(g: Graph, x: Tensor) -> str:
    """In place, to an argument, a buffer or an intermediate, or to a view of one."""
    target = g.random.choice([x, x, *g.values, *g.inputs])
    for world in g.worlds:
        tensor = world[target.name]
        storages = {world[weight.name].untyped_storage().data_ptr() for weight in g.weights}
        if tensor.untyped_storage().data_ptr() in storages or _overlaps_itself(tensor):
            raise ValueError("not writable")
    if not tensor.is_floating_point():
        raise ValueError("an index")
    return g.random.choice(
        [
            f"{target}.mul_(0.5)",
            f"{target}.add_({g.like(*target.shape)}.tanh())",
            f"{target}.copy_({g.like(*target.shape)}.cos())",
            f"{target}[..., {g.random.choice(['0', '1:', '::2'])}].fill_(0.25)",
        ]
    )


def _overlaps_itself(x: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def state(g: Graph, x: Tensor) -> str:
    """Reads a buffer, or updates it with the sum of `x` over its symbolic dimensions."""
    dims = [dim for dim, size in enumerate(x.shape) if varies(size)]
    shape = tuple(size[0] for size in x.shape if not varies(size))
    update = f"{x}.sum({dims}).tanh()" if dims else f"{x}.tanh()"
    fitting = [name for name, buffer in g.state.named_buffers() if buffer.shape == shape]
    name = g.random.choice([*fitting, *fitting, f"b{len(g.lines)}"])
    if name not in fitting:
        g.state.register_buffer(name, torch.zeros(shape))
    buffer = f"self.{name}"
    return g.random.choice(
        [
            f"{buffer} + {update}",
            f"{buffer}.mul_(0.5).add_({update})",
            f"{buffer}.copy_({update} - {buffer} / 2)",
            f"{buffer} = {buffer} / 2 + {update}",
            f"{buffer}.clone(); {buffer} = {update}",
            f"{buffer}; {buffer} = {update}",
        ]
    )


PURE = {sort: 4, scan: 2, size_as_a_number: 3}
EFFECTS = {write: 8, state: 10}
