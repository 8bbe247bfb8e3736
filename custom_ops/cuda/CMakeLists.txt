# tests/cuda/emulator builds the same sources for the host.
file(GLOB sources CONFIGURE_DEPENDS *.cu)
add_library(onnxq_cuda OBJECT ${sources})
target_compile_options(onnxq_cuda PRIVATE -Xcompiler=-Wall,-Wextra)

install(FILES onnxq_turbomind.h DESTINATION onnxq/include)
