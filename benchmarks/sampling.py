"""The attention and warp sections of `make bench`."""

from benchmarks import contender, peers, report, workloads
from benchmarks.measure import Section, Table, mean_ratio, measure_on_cpu, ratios


def _attention_section() -> Section:
    ours = {name: contender.attention(name) for name in ("ffi", "jnp")}
    return workloads.ATTENTION, ours | {"grid_sample": peers.attention()}


def _warp_section() -> Section:
    ours = {name: contender.warp(name) for name in ("ffi", "jnp")}
    others = {"grid_sample": peers.warp(), "map_coordinates": contender.map_coordinates()}
    return workloads.WARPS, ours | others


def _markdown(goals: list[tuple[str, float, str, float]], table: Table) -> str:
    return f"{report.targets(goals)}\n\n{report.times_and_memory(table)}"


def attention() -> str:
    """`deform_attention`, beside PyTorch's `grid_sample` form.

    The batch is 2, with levels of 80x80, 40x40 and 20x20, eight heads of 32 channels and four
    points a level. The decoder has 300 queries, and the encoder one for each pixel.
    """
    table = measure_on_cpu(_attention_section)
    goals: list[tuple[str, float, str, float]] = [
        (
            f"Training the {name}, grid_sample / {ours}",
            table[name]["grid_sample"].train / table[name][ours].train,
            ">=",
            goal,
        )
        for name, ours, goal in (
            ("decoder", "ffi", 5),
            ("decoder", "jnp", 3),
            ("encoder", "ffi", 10),
            ("encoder", "jnp", 3),
        )
    ]
    share = table["encoder"]["ffi"].memory / table["encoder"]["grid_sample"].memory
    return _markdown([*goals, ("The encoder's memory, ffi / grid_sample", share, "<=", 0.2)], table)


def warp() -> str:
    """`warp`, beside PyTorch's `grid_sample` and JAX's `map_coordinates`.

    A workload's name is the shape of `x`. The forward time at 64 channels is unsteady.
    """
    table = measure_on_cpu(_warp_section)
    goals: list[tuple[str, float, str, float]] = [
        (f"{title}, {peer} / {ours}{which}", ratio, ">=", goal)
        for title, field, peer, ours, goal in (
            ("Training", "train", "grid_sample", "ffi", 3),
            ("Training", "train", "map_coordinates", "jnp", 1),
            ("Forward", "forward", "map_coordinates", "jnp", 1),
        )
        for which, ratio in (
            ("", mean_ratio(table, peer, ours, field)),
            (", worst shape", min(ratios(table, peer, ours, field))),
        )
    ]
    return _markdown(goals, table)
