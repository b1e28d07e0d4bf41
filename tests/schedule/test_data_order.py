"""Which task comes when."""

from areal_bus.schedule.data_order import DataOrder


def test_each_epoch_takes_every_row_once_in_its_own_seeded_order():
    order = DataOrder(20, seed=1, shuffle=True)
    first, second = ([order.locate(20 * epoch + index) for index in range(20)] for epoch in range(2))
    assert sorted(first + second) == [(epoch, row) for epoch in range(2) for row in range(20)]
    assert [row for _, row in first] != [row for _, row in second]
    assert [DataOrder(20, 1, True).locate(index) for index in range(20)] == first
    assert [DataOrder(20, 2, True).locate(index) for index in range(20)] != first
