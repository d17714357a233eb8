import pytest

from tests.training import toy_job


@pytest.fixture
def on_ranks(tmp_path_factory):
    return lambda *args, **options: toy_job.on_ranks(
        tmp_path_factory.mktemp("ranks"), *args, **options
    )


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The toy training, never interrupted."""
    folder = tmp_path_factory.mktemp("whole")
    toy_job.train(folder, snapshots=True)
    return folder
