from advfast import bench

CASES = [bench.mim()]


def test_mim(contend, case, name):
    contend(case, name, rounds=1)
