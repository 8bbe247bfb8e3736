# tests/cuda/emulator builds the same sources for the host.
file(GLOB sources CONFIGURE_DEPENDS *.cu)
add_library(onnxq_cuda OBJECT ${sources})
# A plain division is then within two units in the last place, and has no branch: that halves the
# cost of a gate. What must round exactly calls exact_divide.
target_compile_options(onnxq_cuda PRIVATE -Xcompiler=-Wall,-Wextra --prec-div=false)
