"""Integer helpers for launch sizes.

Triton's own functions take 3 µs a call, which would add a second to a worker's start.
"""


def cdiv(count: int, each: int) -> int:
    return -(-count // each)


def next_power_of_2(count: int) -> int:
    return count and 1 << (count - 1).bit_length()
