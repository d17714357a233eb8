"""MAP and search on random codes beside plain torch, on a GPU where there is one."""

from advfast import bench

CASES = [bench.mean_average_precision(), bench.search()]


def test_hamming(contend, case, name):
    contend(case, name, rounds=1 if name == "eager" else 9)
