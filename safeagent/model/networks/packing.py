"""A network as one line of text, which a formulation's file or a certificate can hold.

The text is base64 of zlib of a line of JSON, which lists the layers, followed by their weights and biases as
little-endian floats. Those have 32 bits if that changes none of them, and otherwise 64.
"""

import base64
import json
import zlib
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError
from safeagent.model.networks.layers import FUNCTIONS, MAX_UNITS, Affine, Circuit, Elementwise, Layer

FORMAT = 1
_MAX_BYTES = 20_000_000
_FLOATS = {32: "<f4", 64: "<f8"}


def pack(circuit: Circuit) -> str:
    affine = [layer for layer in circuit.layers if isinstance(layer, Affine)]
    numbers = np.concatenate([[], *(array.ravel() for layer in affine for array in (layer.weights, layer.bias))])
    with np.errstate(over="ignore"):
        bits = 32 if np.array_equal(numbers.astype(np.float32), numbers) else 64
    layers = [
        ["affine" if isinstance(layer, Affine) else layer.function, len(layer), layer.sources.ravel().tolist()]
        for layer in circuit.layers
    ]
    header = {"format": FORMAT, "bits": bits, "inputs": circuit.inputs, "layers": layers, "outputs": circuit.outputs}
    data = json.dumps(header, separators=(",", ":")).encode() + b"\n" + numbers.astype(_FLOATS[bits]).tobytes()
    return base64.b64encode(zlib.compress(data)).decode()


def unpack(text: str) -> Circuit:
    try:
        stream = zlib.decompressobj()
        data = stream.decompress(base64.b64decode("".join(text.split()), validate=True), _MAX_BYTES)
        _require(stream.eof, "it is cut short, or too long")
        line, _, numbers = data.partition(b"\n")
        header = json.loads(line)
        if header["format"] == FORMAT:
            return _circuit(header, np.frombuffer(numbers, _FLOATS[header["bits"]]).astype(float))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, zlib.error) as error:
        raise ModelError(f"its layers are damaged ({str(error)[:100]}). Save the formulation again.") from None
    raise ModelError(f"its layers are not in the format that this release reads ({FORMAT}). Upgrade safeagent.")


def _circuit(header: dict[str, Any], numbers: np.ndarray) -> Circuit:
    units = _count(header["inputs"])
    layers: list[Layer] = []
    for function, length, listed in header["layers"]:
        _require(all(type(unit) is int and 0 <= unit < units for unit in listed), "a layer reads a later unit")
        sources = np.array(listed, np.int64)
        units += _count(length)
        if function == "affine":
            weights, bias, numbers = np.split(numbers, [length * len(sources), length * (len(sources) + 1)])
            layers.append(Affine(sources, weights.reshape(length, len(sources)), bias.reshape(length)))
        else:
            layers.append(Elementwise(function, sources.reshape(length, FUNCTIONS[function][0])))
    outputs = tuple(header["outputs"])
    _count(len(outputs))
    _require(all(type(unit) is str or (type(unit) is int and 0 <= unit < units) for unit in outputs), "no such output")
    _require(not len(numbers), "there are weights left over")
    return Circuit(header["inputs"], tuple(layers), outputs)


def _count(value: Any) -> int:
    _require(type(value) is int and 0 < value <= MAX_UNITS, "a size is out of range")
    return int(value)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
