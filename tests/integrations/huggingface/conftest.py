import pytest


def pytest_itemcollected(item):
    """A stock model, adapter or callback must give no warning of ours, of any kind."""
    item.add_marker(pytest.mark.filterwarnings("error::reprostate.errors.ReprostateWarning"))
