"""`onnxq doctor`, and the case list that every back end must pass.

All but `nodes` needs only numpy, so that it runs on a bare GPU machine.
"""
