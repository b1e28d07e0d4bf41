"""A reward for a random model. It differs between answers, so each has an advantage and is trained on."""

import zlib


def noise(response: str, **row: object) -> float:
    return zlib.crc32(response.encode()) / 2**32
