from advfast import bench

CASES = [bench.regenet_queries(), bench.regenet_step()]


def test_regenet(contend, case, name):
    contend(case, name, rounds=5)
