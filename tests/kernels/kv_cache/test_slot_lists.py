import pytest
import torch

from baton.kernels.kv_cache.slot_lists import Pages
from baton.kernels.kv_cache.slot_lists.reference import pooled_slots_torch, selected_slots_torch, window_slots_torch
from baton.kernels.kv_cache.slot_lists.triton_kernel import (
    pooled_slots_triton,
    selected_slots_triton,
    window_slots_triton,
)


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture
def pages(ints):
    return Pages(ints([[5, 2, 7], [3, 9, 1]]), sequences=ints([1, 0]), positions=ints([1, 9]), block_rows=4)


@pytest.mark.parametrize("look_up", [window_slots_torch, window_slots_triton])
def test_windows_stop_at_position_zero_and_at_the_floor(look_up, pages, ints):
    assert look_up(pages, 3, None).tolist() == [[-1, 12, 13], [11, 28, 29]]
    assert look_up(pages, 3, ints([0, 8])).tolist() == [[-1, 12, 13], [-1, 28, 29]]


@pytest.mark.parametrize("look_up", [selected_slots_torch, selected_slots_triton])
def test_selections_count_through_the_pool_if_there_is_one(look_up, pages, ints):
    selection = ints([[0, 1, -1], [0, 2, 3]])
    rows, slots = look_up(pages, selection, None, 2)
    assert (rows.tolist(), slots.tolist()) == (selection.tolist(), [[12, 13, -1], [20, 22, 23]])
    rows, slots = look_up(pages, selection, ints([[0, -1], [2, 4]]), 2)
    assert (rows.tolist(), slots.tolist()) == ([[0, 1, -1], [4, 8, 9]], [[12, 13, -1], [8, 28, 29]])


@pytest.mark.parametrize("look_up", [pooled_slots_torch, pooled_slots_triton])
def test_the_unfinished_group_follows_the_chosen_ones(look_up, pages, ints):
    assert look_up(pages, ints([[-1], [1]]), 4, 0).tolist() == [[12, 13] + [-1] * 6, [8, 9, 10, 11, 28, 29, -1, -1]]
    assert look_up(pages, ints([[0, -1], [0, 3]]), 2, 1).tolist() == [[-1, 13] + [-1] * 4, [-1, 21, 10, 11, -1, -1]]
