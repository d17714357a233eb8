import torch

from advfast import bench

CASES = [bench.sic_views(), bench.sic_views(dtype=torch.bfloat16, crop=0.3)]


def test_sic_views(contend, case, name):
    contend(case, name)
