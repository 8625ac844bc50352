import math

import numpy as np
import pytest

from torchport_compat import checks
from torchport_compat.errors import ConfigError


@pytest.mark.parametrize("value", [1000, 1e3, np.int64(1000), np.float32(1000)])
def test_a_count_may_be_any_whole_number(value):
    result = checks.count("steps", value)
    assert (result, type(result)) == (1000, int)


@pytest.mark.parametrize("value", [0, 1.5, "3", True, None, math.inf, math.nan, [1], np.ones(2)])
def test_other_counts_are_refused(value):
    with pytest.raises(ConfigError, match="steps must be a whole number of at least 1"):
        checks.count("steps", value)


@pytest.mark.parametrize("value", [-0.1, 1.1, "0.5", True, None, math.nan, 10**400])
def test_a_number_is_held_to_its_bounds(value):
    assert checks.number("rho", np.float32(1), least=0, most=1) == 1
    with pytest.raises(ConfigError, match="rho must be a number from 0 to 1"):
        checks.number("rho", value, least=0, most=1)
