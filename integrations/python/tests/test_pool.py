import pytest

import hetmem


def test_an_unknown_backend_is_named_with_the_choices():
    with pytest.raises(ValueError, match="tape.*expected host"):
        hetmem.Pool("tape")
