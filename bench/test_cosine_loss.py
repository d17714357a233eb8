from advfast import bench

CASES = [
    bench.cosine_loss(),
    bench.cosine_loss(batch=1, classes=10),
    bench.cosine_loss(classes=21_000),
]


def test_cosine_loss(contend, case, name):
    contend(case, name)
