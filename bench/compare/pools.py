"""The peers' pools, their content, and the scattering of blocks over them."""

import mmap

import numpy as np
from numpy.typing import NDArray

POOL_BYTES = 1 << 30
PAGE = 4096
HUGE_PAGE = 2 << 20

Pool = NDArray[np.uint8]
Ids = NDArray[np.int32]


def new_pool(is_source: bool) -> Pool:
    """A resident pool on huge pages: a source holds `Content`, and a destination zeros."""
    memory = mmap.mmap(-1, POOL_BYTES + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    start = -raw.ctypes.data % HUGE_PAGE
    pool = raw[start : start + POOL_BYTES]
    if is_source:
        Content().fill(pool)
    else:
        pool[::PAGE] = 0
    return pool


def scatter(block_bytes: int, blocks: int) -> tuple[Ids, Ids]:
    """Source and destination block ids, with one row for each request."""
    total, rng = POOL_BYTES // block_bytes, np.random.default_rng(2)

    def rows() -> Ids:
        return rng.permutation(total)[: total - total % blocks].astype(np.int32).reshape(-1, blocks)

    return rows(), rows()


class Content:
    """One random page, XOR a random key for each page of the pool. Every byte is odd."""

    def __init__(self) -> None:
        rng, low_bits = np.random.default_rng(1), np.uint64(0x0101010101010101)
        self.page = rng.integers(0, 1 << 64, PAGE // 8, np.uint64) | low_bits
        self.keys = rng.integers(0, 1 << 64, POOL_BYTES // PAGE, np.uint64) & ~low_bits

    def fill(self, pool: Pool) -> None:
        pages = pool.view(np.uint64).reshape(-1, PAGE // 8)
        np.bitwise_xor(self.keys[:, None], self.page, out=pages)

    def has_landed(self, pool: Pool, block_bytes: int, sources: Ids, destinations: Ids) -> bool:
        """Whether every byte of the destination blocks is that of their source."""
        pages, per_block = pool.view(np.uint64).reshape(-1, PAGE // 8), block_bytes // PAGE
        origins, places = (
            (ids.reshape(-1, 1) * per_block + np.arange(per_block)).ravel()
            for ids in (sources, destinations)
        )
        batches = [slice(first, first + 64) for first in range(0, len(origins), 64)]
        return bool(batches) and all(
            np.array_equal(pages[places[batch]], self.keys[origins[batch], None] ^ self.page)
            for batch in batches
        )
