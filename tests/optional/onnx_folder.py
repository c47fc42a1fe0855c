"""Hold every ONNX file under a folder against onnxruntime: python -m tests.optional.onnx_folder FOLDER"""

import math
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

import safeagent as sa
from tests.importers.doubles import network_values

POINTS = 1_000
TOLERANCE = 1e-4  # Relative to the output's largest size, or to 1. onnxruntime computes with 32 bits.


def runtime_values(model, points):
    """The outputs for each row of `points`, and who computed them: onnxruntime cannot run the oldest opsets."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session, peer = onnxruntime.InferenceSession(model.SerializeToString(), options), "onnxruntime"
    except (runtime_errors.Fail, runtime_errors.NotImplemented, runtime_errors.InvalidGraph):
        session, peer = ReferenceEvaluator(model), "onnx.reference"
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: value.type.tensor_type for value in model.graph.input if value.name not in weights}
    shapes = [[axis.dim_value or 1 for axis in tensor.shape.dim] for tensor in inputs.values()]
    rows = []
    for point in points:
        parts = np.split(point, np.cumsum([math.prod(shape) for shape in shapes]))
        feed = {
            name: part.reshape(shape).astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            for (name, tensor), shape, part in zip(inputs.items(), shapes, parts, strict=False)
        }
        rows.append(np.concatenate([np.ravel(output) for output in session.run(None, feed)]))
    return np.array(rows, float), peer


def disagreement(path, count=POINTS):
    network = sa.Network.from_onnx(path)
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(count, network.inputs)) * rng.choice([0.1, 1, 5], (count, 1))).astype(np.float32)
    expected, peer = runtime_values(onnx.load(path), points)
    errors = np.abs(network_values(network, points) - expected) / np.maximum(1, np.abs(expected).max(axis=0))
    return errors.max(), peer


def main(folder):
    failures = 0
    for path in sorted(Path(folder).rglob("*.onnx")):
        started = time.process_time()
        try:
            error, peer = disagreement(path)
            outcome = f"{'agrees' if error <= TOLERANCE else 'DIFFERS'} within {error:.1e} of {peer}"
        except sa.ModelError as refusal:
            error, outcome = math.inf, f"REFUSED: {refusal}"
        failures += not error <= TOLERANCE
        print(f"{path.relative_to(folder)}: {outcome} ({time.process_time() - started:.1f} CPU s)", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) > 0)
