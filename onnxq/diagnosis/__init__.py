"""`onnxq doctor`, the checks of a GPU, and the case list that every back end must pass.

All but `nodes` and `tiny_decoder` needs only numpy, so that it runs on a bare GPU machine.
"""
