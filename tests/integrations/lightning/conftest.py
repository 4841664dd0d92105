import pytest

import reprostate as rs
from tests.integrations.lightning.fitting import fit


@pytest.fixture(scope="package", autouse=True)
def _warm(tmp_path_factory):
    """A first fit imports and looks up much, which every forked child would do again."""
    fit(tmp_path_factory.mktemp("warm"), max_steps=1)
    rs.State.reset()
