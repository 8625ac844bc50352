import pytest

from tests.contract.entry import all_entries


@pytest.fixture(params=all_entries(), ids=lambda entry: entry.name)
def entry(request):
    return request.param
