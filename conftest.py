import sys
from pathlib import Path

import pytest
import torch

# Last, since our kernels/ would otherwise hide the `kernels` package that transformers imports.
sys.path.append(str(Path(__file__).parent))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """Or a shared fixture's draws would depend on which tests its process ran before."""
    if fixturedef.scope != "function":
        torch.manual_seed(0)
