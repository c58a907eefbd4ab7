"""Matrix products in floats, with what is folded into them."""

from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern


def activated(g: GraphBuilder, x: Tensor, *more: str) -> Tensor:
    activation = g.form("activation", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip", *more)
    return g.Clip(x, -0.5, 1) if activation == "Clip" else g.add(activation, x)


def batch_norm(g: GraphBuilder, x: Tensor, channels: int) -> Tensor:
    statistics = (g.weight(name, [channels]) for name in ("scale", "shift", "mean"))
    return g.BatchNormalization(x, *statistics, g.positive("variance", [channels], 1))


def _sizes(g: GraphBuilder) -> tuple[int, int, int]:
    m, k, n = g.dim("M"), g.dim("K"), g.dim("N")
    return m, 0 if g.form("sums nothing", *[False] * 9, True) else k, n


@pattern()
def FusedMatMul(g: GraphBuilder) -> Tensor:
    """A Transpose is folded in."""
    batch, (m, k, n) = g.dims("batch", 1, 0, 2), _sizes(g)
    folded = g.form("folded", "a transposed", "b transposed", "both transposed", "a's batch moved", "b's batch moved")
    vector = g.form("vector", "none", "none", "none", "a" if folded[0] == "b" else "b")
    is_cast = g.form("is cast after its transpose", False, False, True)

    def transposed(name: str, shape: list[int], perm: list[int]) -> Tensor:
        """In mixed precision a Cast lies before the product, and the optimiser moves the Transpose past it."""
        if is_cast:
            return g.Cast(g.Transpose(g.fed(name, shape, "float16"), perm=perm), to=TensorProto.FLOAT)
        return g.Transpose(g.fed(name, shape), perm=perm)

    def operand(name: str, rows: int, columns: int) -> Tensor:
        rank = len(batch) + 2
        if vector != name and folded in (f"{name} transposed", "both transposed"):
            return transposed(name, [*batch, columns, rows], [*range(rank - 2), rank - 1, rank - 2])
        if vector != name and folded == f"{name}'s batch moved":
            if g.flag("is transposed too"):
                return transposed(name, [columns, *batch, rows], [*range(1, rank), 0])
            return transposed(name, [rows, *batch, columns], [*range(1, rank - 1), 0, rank - 1])
        shape = [k] if vector == name else [*batch, rows, columns]
        return g.fed(name, shape) if name == "a" or g.form("b is fed", True, False) else g.weight(name, shape[-2:])

    product = operand("a", m, k) @ operand("b", k, n)
    return product / 4 if g.form("is scaled too", False, False, True) else product


@pattern(variant_of="FusedMatMul")
def BatchMovedMatMul(g: GraphBuilder) -> Tensor:
    return FusedMatMul(g.only({"folded": "a's batch moved"}))


@pattern(becomes="FusedMatMul")
def ScaledMatMul(g: GraphBuilder) -> Tensor:
    batch, (m, k, n) = g.dims("batch", 0, 1, 2), _sizes(g)
    folded = g.form("folded", "a scaled", "b scaled", "y scaled", "all scaled")
    vector, divides = g.form("vector", "none", "none", "none", "a", "b"), g.flag("divides") != (folded == "y scaled")

    def scaled(name: str, x: Tensor) -> Tensor:
        return x if folded not in (f"{name} scaled", "all scaled") else x / 4 if divides else x * 2.5

    a, shape = g.fed("a", [k] if vector == "a" else [*batch, m, k]), [k] if vector == "b" else [*batch, k, n]
    b = g.fed("b", shape) if g.form("b is fed", True, False) else g.weight("b", shape[-2:])
    return scaled("y", scaled("a", a) @ scaled("b", b))


@pattern()
def FusedGemm(g: GraphBuilder) -> Tensor:
    m, k, n = _sizes(g)
    product = g.form("product", "Gemm", "Gemm", "MatMul", "MatMul with a batch")
    x = g.fed("x", [2, m, k] if product == "MatMul with a batch" else [m, k])
    w, bias = g.weight("w", [k, n]), g.weight("bias", [n])
    y = g.Gemm(x, w, bias) if product == "Gemm" else x @ w + bias
    return activated(g, y, "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu")


@pattern(becomes="Gemm")
def MatMulAdd(g: GraphBuilder) -> Tensor:
    leading, (_, k, n) = g.dims("leading", 1, 2, 3, 0), _sizes(g)
    x, w = g.fed("x", [*leading, k]), g.fed("w", [k, n]) if g.flag("w is fed") else g.weight("w", [k, n])
    return x @ w + (g.fed("z", [*leading, n]) if g.flag("adds a residual") else g.weight("bias", [n]))


@pattern(loses="Transpose, Sum")
def GemmNeighbours(g: GraphBuilder) -> Tensor:
    """Gemm takes in the Transpose of an operand or of its result, and a Sum."""
    m, k, n = _sizes(g)
    folded = g.form(
        "folded", "a transposed", "b transposed", "both transposed", "y transposed", "a Sum", "all transposed"
    )

    def operand(name: str, rows: int, columns: int) -> Tensor:
        if folded in (f"{name} transposed", "both transposed", "all transposed"):
            return g.Transpose(g.fed(name, [columns, rows]), perm=[1, 0])
        return g.fed(name, [rows, columns])

    a, b = operand("a", m, k), operand("b", k, n)
    if folded == "a Sum":
        return g.Sum(g.Gemm(a, b), g.fed("c", [m, n]))
    if folded in ("y transposed", "all transposed"):
        return g.Transpose(g.Gemm(a, b, g.weight("bias", [n]) if g.flag("biased") else None), perm=[1, 0])
    return g.Gemm(a, b, g.weight("bias", [n]))


@pattern(loses="Sum", variant_of="GemmNeighbours")
def GemmSum(g: GraphBuilder) -> Tensor:
    return GemmNeighbours(g.only({"folded": "a Sum"}))


@pattern(loses="Transpose", variant_of="GemmNeighbours")
def TransposedGemm(g: GraphBuilder) -> Tensor:
    return GemmNeighbours(g.only({"folded": "all transposed"}))


@pattern(loses="BatchNormalization")
def MatMulBatchNorm(g: GraphBuilder) -> Tensor:
    m, k, n = _sizes(g)
    y = g.fed("x", [m, k]) @ g.weight("w", [k, n])
    between = g.form("between", "nothing", "Reshape", "Transpose")
    if between == "Transpose":
        return batch_norm(g, g.Transpose(y, perm=[1, 0]), m)
    return batch_norm(g, g.Reshape(y, [-1, n]) if between == "Reshape" else y, n)
