"""The lossless difference between two equally long pieces of a weights file.

A small update leaves most 16-bit words as they were, and moves the rest by a few units in the last place.
So a delta is a bit mask of the words that changed and their differences, compressed with zstd.
"""

import numpy as np
import zstandard


def difference(base: bytes, target: bytes) -> bytes | None:
    """The delta from base to target, or None if it would be no smaller than the target."""
    if len(base) != len(target) or len(target) % 2:
        return None
    changes = np.frombuffer(target, "<i2") - np.frombuffer(base, "<i2")
    changed = changes != 0
    changes = changes.compress(changed)
    zigzag = (changes << 1) ^ (changes >> 15)  # small changes of either sign get a zero high byte
    low, high = zigzag.view(np.uint8).reshape(-1, 2).T
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    delta = b""
    for part in (np.packbits(changed), low, high):
        # A block each, so that each gets its own entropy code.
        delta += compressor.compress(part.tobytes()) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    delta += compressor.flush()
    return delta if len(delta) < len(target) else None


def apply_difference(base: bytes, delta: bytes) -> bytes:
    """Raises ValueError for a delta that cannot belong to a base of this length."""
    words = np.frombuffer(base, "<u2").copy()
    mask_bytes = (words.size + 7) // 8
    try:
        plain = zstandard.ZstdDecompressor().stream_reader(delta).read(mask_bytes + len(base))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    parts = np.frombuffer(plain, np.uint8)
    changed = np.flatnonzero(np.unpackbits(parts[:mask_bytes], count=words.size).view(bool))
    low, high = parts[mask_bytes:].reshape(2, changed.size).astype(np.uint16)
    zigzag = low | (high << 8)
    words[changed] += (zigzag >> 1) ^ -(zigzag & 1)
    return words.tobytes()
