"""The oracle against numbers published in other projects' tests."""

import pytest

from tests.evidence import SHARED, VECTORS, vector_agrees


@pytest.mark.skipif(not SHARED, reason="OPCONFORM_SHARED does not name a folder with published vectors")
@pytest.mark.parametrize("folder", VECTORS, ids=lambda folder: folder.name)
def test_the_oracle_reproduces_the_vector(folder):
    assert vector_agrees(folder)
