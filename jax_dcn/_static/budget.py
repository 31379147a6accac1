"""The memory that a call may use for temporary arrays, and how its stages divide it.

The budget starts as the user's `workspace_bytes`. Each stage of the lowering spends some of it and
hands the rest on. A back end divides what is left by itself, with the help of the shares below, or
for the CPU kernels in `xla_ffi/cpu/planner.h`.
"""

import dataclasses

# Stands for `workspace_bytes=None` until the platform is known: see `Budget.on`.
DEFAULT_BYTES = 0


@dataclasses.dataclass(frozen=True)
class Budget:
    bytes: int

    def on(self, platform: str | None) -> "Budget":
        """This budget, or the platform's default. A GPU needs larger tiles to be kept busy."""
        return Budget(self.bytes or (256 if platform in ("cuda", "rocm") else 64) << 20)

    def shared_by(self, ways: int) -> "Budget":
        """The budget of each of several things that are held at the same time."""
        return Budget(max(1, self.bytes // max(1, ways)))

    def after(self, spent: int) -> "Budget":
        return Budget(self.bytes - spent)

    def count(self, bytes_each: int) -> int:
        """How many things of this size fit. It is at least one, so that the work can go on."""
        return max(1, self.bytes // bytes_each)

    def for_chunks(self) -> "Budget":
        """The share for copies of arrays that a batch's examples have in common.

        It is capped, because a larger chunk of examples could pass the limits on a call's size.
        """
        return Budget(min(self.bytes // 4, 256 << 20))

    def for_border(self) -> "Budget":
        """The share for a border of zeros around a copy of x. A border only saves time."""
        return Budget(self.bytes // 16)

    def for_split_sums(self) -> "Budget":
        """The share for the partial sums that XLA holds when it splits a product's sum on a GPU."""
        return Budget(min(self.bytes // 4, 8 << 20))

    def for_tpu_table(self) -> "Budget":
        """The share for the TPU's packed copy of x, beyond what the operands' sizes allow it."""
        return Budget(self.bytes // 2)

    def for_tpu_tile(self) -> "Budget":
        """The share for a TPU's tile. A quarter is left over for the padding of its arrays."""
        return Budget(self.bytes * 3 // 4)
