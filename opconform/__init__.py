"""Cases, right outputs and verdicts for ONNX Runtime's contrib ops, for use in your own tests.

    from hypothesis import given, settings
    from opconform import assert_conforms, cases

    @settings(deadline=None)
    @given(cases("FusedMatMul", where={"dtype": "float32"}))
    def test_fused_matmul(case):
        assert_conforms(case, my_runtime.load)

`compare` judges a whole model. A wrong argument raises ValueError. Only the names in `__all__` are offered.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["assert_conforms", "cases", "compare", "expected", "judge", "oracle"]

if TYPE_CHECKING:
    from opconform import oracle
    from opconform._api import assert_conforms, cases, expected, judge
    from opconform._compare import compare
else:
    # On first use. The command lies within this package, and has to start before NumPy is imported.
    def __getattr__(name: str) -> object:
        if name == "oracle":
            return import_module(".oracle", __name__)
        if name in __all__:
            return getattr(import_module("._compare" if name == "compare" else "._api", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
