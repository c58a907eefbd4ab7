"""Ops that sample an image at given coordinates."""

import numpy as np

from generators.builder import NodeBuilder
from generators.dtypes import name_of
from generators.ops import generator, generator_except
from generators.schema import schemas

_NO_FLOATS = {
    f"T1={name_of(dtype)}": "the output takes the input's type and must be a float"
    for dtype in schemas()["GridSample"].inputs[0].dtypes
    if dtype.kind != "f"
}


def _image(node: NodeBuilder, batch: int) -> None:
    node.floats(
        "X", [batch, node.size("channels", 9, tile=32), node.length("height", 9), node.length("width", 17, p=0.15)]
    )


@generator_except(_NO_FLOATS)
def GridSample(node: NodeBuilder) -> None:
    node.dtype("X", "float32", "float16", "float64")
    node.option("mode", "nearest", "bicubic", p=0.55)
    node.option("padding_mode", "border", "reflection", p=0.55)
    node.option("align_corners", 1, p=0.45)
    batch = node.batch()
    _image(node, batch)
    shape = [batch, node.length("grid height", 5), node.length("grid width", 17), 2]
    reach = node.usually("reach of the grid", 0.7, 0.3, 3, p=0.4)
    grid = node.floats("Grid", shape, reach, values=["normal"])
    if node.sometimes("the grid lies on corners and ties"):
        node.input("Grid", np.round(grid * 4) / 4, shape)


@generator
def CropAndResize(node: NodeBuilder) -> None:
    node.option("mode", "nearest", p=0.4)
    node.option("extrapolation_value", 1.5, -7.0, p=0.5)
    batch, boxes = node.batch(empty=False), node.length("boxes", 5, empty=True)
    _image(node, batch)
    margin = node.usually("boxes reach outside by", 0, 0.4, p=0.5)
    corners = node.rng("rois").uniform(-margin, 1 + margin, (boxes, 2, 2))
    if not node.sometimes("boxes may be flipped"):
        corners.sort(axis=1)
    if node.sometimes("boxes lie on edges and ties"):
        corners = np.round(corners * 2) / 2
    node.input("rois", corners.reshape(boxes, 4), [boxes, 4])
    node.integers("batch_indices", [boxes], 0, batch - 1)
    node.input("crop_size", [node.size("crop height", 7), node.size("crop width", 9, tile=32)], weight=True)
