from advfast import bench

CASES = [bench.projected_step(), bench.projected_step(norm="l2")]


def test_projected_step(contend, case, name):
    contend(case, name)
