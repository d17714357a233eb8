from advfast import bench

CASES = [bench.iterative(method=method) for method in ("mim", "logit", "cfm", "s4st")]


def test_iterative(contend, case, name):
    contend(case, name, rounds=1)
