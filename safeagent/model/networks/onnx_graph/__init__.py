"""Reading an ONNX file. Only this package needs the library onnx."""
