"""Checks that a kernel gives a row the same bits in a step of any size."""

import torch

# Launches change their tiling at powers of two, and products also at some multiples of 64.
COUNTS = [1, 2, 3, 8, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 385, 512, 513, 640, 768, 897, 1025, 1153, 1793, 2049]


def assert_rows_independent(run, total, counts=COUNTS):
    """`run(rows)` returns one or more tensors for a slice of `total` rows."""

    def as_bytes(rows):
        results = run(rows)
        results = [results] if torch.is_tensor(results) else results
        return [each.contiguous().view(torch.uint8).view(len(each), -1) for each in results]

    whole = as_bytes(slice(0, total))
    for count in (count for count in counts if count < total):
        first = min(total - count, 37)  # so that a row also moves within its tile
        for index, part in enumerate(as_bytes(slice(first, first + count))):
            assert torch.equal(part, whole[index][first : first + count]), f"result {index} of {count} rows"
