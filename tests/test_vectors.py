"""The oracle against numbers published in other projects' tests."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from backends import oracle
from generators.folder import read_cases, read_outputs

SHARED = os.environ.get("OPCONFORM_SHARED")
VECTORS = sorted(path.parent for path in Path(SHARED).glob("vectors/*/about.json")) if SHARED else []


def check_vector(folder):
    """Elements that the spec leaves open are compared too, since the oracle gives them their customary value."""
    about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
    for case, published in zip(read_cases(folder), read_outputs(folder), strict=True):
        for ours, theirs in zip(oracle.load(case.model)(case.feeds()), published, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), about["rtol"], about["atol"])


@pytest.mark.skipif(not SHARED, reason="OPCONFORM_SHARED does not name a folder with published vectors")
@pytest.mark.parametrize("folder", VECTORS, ids=lambda folder: folder.name)
def test_the_oracle_reproduces_the_vector(folder):
    check_vector(folder)
