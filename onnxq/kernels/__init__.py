"""The kernels without ONNX Runtime: their C entry point, and the cases that check them.

Everything here needs only numpy, so that it runs on a bare GPU machine and in `onnxq doctor`.
"""
