"""Running a model: sessions, the op library, what inputs and outputs mean, and decoding.

This file imports nothing: `binding` and `driver` serve machines that have only numpy.
"""
