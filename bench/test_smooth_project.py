from advfast import bench

CASES = [bench.smooth_project(), bench.smooth_project(channels_last=True)]


def test_smooth_project(contend, case, name):
    contend(case, name)
