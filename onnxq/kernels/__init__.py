"""The kernels without ONNX Runtime: their C entry point, and the cases that check them.

All but `nodes` needs only numpy, so that it runs on a bare GPU machine and in `onnxq doctor`.
"""
