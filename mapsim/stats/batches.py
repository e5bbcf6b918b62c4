"""Batch sizes for vectorized resampling."""

# Arrays of this many elements fit in the CPU cache, which also bounds peak memory.
BATCH_ELEMENTS = 2**16
# Each batch sorts the cells once, and this many draws amortize that cost.
MIN_BATCH_SIZE = 16


def compute_batch_sizes(draw_count: int, cell_count: int) -> list[int]:
    """Return batch sizes that sum to `draw_count`.

    The sizes do not affect results, because all batches consume one random stream.
    """
    batch_size = max(MIN_BATCH_SIZE, BATCH_ELEMENTS // max(cell_count, 1))
    return [min(batch_size, draw_count - start) for start in range(0, draw_count, batch_size)]
