"""Runs a session of ONNX Runtime on bound buffers: for types that NumPy lacks, and for updates in place."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ._common import packed, unpacked

# Types that NumPy lacks: their ONNX number, and the dtype that holds their bits.
RAW_TYPES = {
    "tensor(bfloat16)": (16, "uint16"),
    "tensor(float8e4m3fn)": (17, "uint8"),
    "tensor(float8e4m3fnuz)": (18, "uint8"),
    "tensor(float8e5m2)": (19, "uint8"),
    "tensor(float8e5m2fnuz)": (20, "uint8"),
    "tensor(uint4)": (21, "uint8"),
    "tensor(int4)": (22, "int8"),
    "tensor(float4e2m1)": (23, "uint8"),
    "tensor(float8e8m0)": (24, "uint8"),
    "tensor(uint2)": (25, "uint8"),
    "tensor(int2)": (26, "int8"),
}
PACKED_BITS = {"tensor(uint4)": 4, "tensor(int4)": 4, "tensor(float4e2m1)": 4, "tensor(uint2)": 2, "tensor(int2)": 2}


class Device(NamedTuple):
    name: str
    number: int = 0


def run_bound(
    session: Any, inputs: dict[str, np.ndarray], types: dict[str, str], shared: dict[str, str], device: Device
) -> list[np.ndarray]:
    """`shared` gives, for an output, the input whose very buffer it is. Those buffers are put on the device."""
    binding = session.io_binding()
    values, addresses = {}, {}
    for name, array in inputs.items():
        if types[name] in RAW_TYPES and not hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
            raise NotImplementedError(f"this release's Python API cannot take a {types[name]}")
        is_placed = name in shared.values() and device.name != "cpu" and array.size  # nothing has no address
        values[name] = _on_device(session, array, device) if is_placed else _on_host(array, types[name])
        if is_placed and types[name] in RAW_TYPES:
            # No call copies such a type to a device. So its bits go there, and their address is bound as that type.
            addresses[name] = (*device, RAW_TYPES[types[name]][0], array.shape, values[name].data_ptr())
            binding.bind_input(name, *addresses[name])
        else:
            binding.bind_ortvalue_input(name, values[name])
    declared = [value.name for value in session.get_outputs()]
    names = list(dict.fromkeys(declared))  # A graph may list an output twice, and a binding holds it once.
    for name in names:
        if name not in shared:
            binding.bind_output(name)
        elif shared[name] in addresses:
            binding.bind_output(name, *addresses[shared[name]])
        else:
            binding.bind_ortvalue_output(name, values[shared[name]])
    session.run_with_iobinding(binding)
    if shared and device.name == "webgpu":  # its buffers cannot be read one by one
        arrays = list(binding.copy_outputs_to_cpu())
    else:
        arrays = [
            np.array(values[shared[name]].numpy()) if shared.get(name) in addresses else _as_array(value, types[name])
            for name, value in zip(names, binding.get_outputs())
        ]
    by_name = dict(zip(names, arrays))
    return [by_name[name] for name in declared]


def _on_host(array: np.ndarray, tensor_type: str) -> Any:
    if tensor_type in PACKED_BITS:
        # ONNX Runtime takes the shape from the array, and reads the packed elements from the start of its memory.
        data = packed(array, PACKED_BITS[tensor_type])
        array = np.pad(data, (0, array.size - data.size)).reshape(array.shape)
    if tensor_type in RAW_TYPES:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.copy(), RAW_TYPES[tensor_type][0])
    return ort.OrtValue.ortvalue_from_numpy(array.copy())


def _on_device(session: Any, array: np.ndarray, device: Device) -> Any:
    if device.name != "webgpu":
        return ort.OrtValue.ortvalue_from_numpy(array.copy(), *device)
    value = session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, *device)  # only it has an allocator
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array.copy())], [value])
    return value


def _as_array(value: Any, tensor_type: str) -> np.ndarray:
    if tensor_type not in RAW_TYPES:
        return np.array(value.numpy())
    dtype, count = np.dtype(RAW_TYPES[tensor_type][1]), math.prod(value.shape())
    width = PACKED_BITS.get(tensor_type, 8 * dtype.itemsize)
    size = (count * width + 7) // 8
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", dtype)
    return unpacked(bits, value.shape(), width) if width < 8 else bits.reshape(value.shape())
