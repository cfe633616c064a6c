"""Export of the convnet to ONNX and Q8.8 fixed point, and the Q8.8 simulator. See docs/export.md for the formats."""

EXPORT_FORMATS = ("onnx-int8", "q8.8")
