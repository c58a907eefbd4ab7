"""Cases, right outputs and verdicts for ONNX Runtime's contrib ops, for use in your own tests.

    from hypothesis import given, settings
    from opconform import assert_conforms, cases

    @settings(deadline=None)
    @given(cases("FusedMatMul", where={"dtype": "float32"}))
    def test_fused_matmul(case):
        assert_conforms(case, my_runtime.load)

`compare` judges a whole model. A wrong argument raises ValueError. Only the functions in `__all__` are offered.
"""

from importlib.util import find_spec
from pathlib import Path

__all__ = ["assert_conforms", "cases", "compare", "expected", "judge"]

for _package in ("backends", "conformance", "generators", "reports"):
    _found = find_spec(_package)
    _places = [Path(place).resolve() for place in (_found and _found.submodule_search_locations) or ()]
    if _found and _places != [Path(__file__).resolve().parents[1] / _package]:
        raise ImportError(
            f"opconform has a package called `{_package}`, and {_found.origin or _places[0]} shadows it. "
            "Rename yours, or keep its folder off sys.path: `pytest --import-mode=importlib` and `python -P` do."
        )

from opconform._api import assert_conforms, cases, expected, judge  # noqa: E402
from opconform._compare import compare  # noqa: E402
