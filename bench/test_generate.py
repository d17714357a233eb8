from advfast import bench

CASES = [bench.generate(batch=1), bench.generate(batch=16)]


def test_generate(contend, case, name):
    contend(case, name, rounds=5)
