from areal_bus.system.meter import Meter


def test_a_meter_counts_each_second_once():
    now = 0
    meter = Meter(lambda: now)
    with meter.doing("awaiting_rewards"):
        now = 1
        with meter.doing("generating"), meter.doing("generating"):
            now = 3
    meter.concurrency = 4
    with meter.doing("grading"):
        now = 11
    assert meter.read() == {"awaiting_rewards": 1, "generating": 2, "grading": 2, "idle": 6}


def test_a_little_evaluating_takes_only_its_share_of_a_generators_time():
    now = 0
    meter = Meter(lambda: now)
    with meter.doing("evaluating"):
        with meter.doing("generating"), meter.doing("generating"), meter.doing("generating"):
            now = 8
        now = 9
    assert meter.read() == {"evaluating": 3, "generating": 6, "idle": 0}
