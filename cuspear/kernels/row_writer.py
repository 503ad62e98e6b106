"""The host's side of cuda_src/common/row_writer.cuh."""

LEAST_STORE_BYTES = 64  # Of neighbours, for a store to fill most of the sectors that it touches.


def needs_stage(pack_bytes: int, packs: int, row_threads: int) -> bool:
    """The option kStaged. With one pack for each thread, a warp's store is contiguous as it is."""
    return packs > 1 and pack_bytes * row_threads < LEAST_STORE_BYTES
