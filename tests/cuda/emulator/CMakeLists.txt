# The CUDA kernels and their launch logic, compiled for the host against the emulator:
#   cmake -S custom_ops -B BUILD -DONNXQ_CUDA_SOURCE_DIR=$PWD/tests/cuda/emulator
set(kernel_dir ${PROJECT_SOURCE_DIR}/cuda)
file(GLOB kernels CONFIGURE_DEPENDS ${kernel_dir}/*.cu)
set(emulator bulk_copies.cc constants.cc instructions.cc mbarriers.cc runtime.cc simt.cc)

add_library(onnxq_cuda OBJECT ${kernels} ${emulator})
target_include_directories(onnxq_cuda PRIVATE . ${kernel_dir})
target_compile_definitions(onnxq_cuda PRIVATE ONNXQ_EMULATED)
target_compile_options(onnxq_cuda PRIVATE -ffp-contract=off -Wno-unknown-pragmas)

# Sanitizers cannot follow a fiber's stack, so they watch the heap, where "device" memory is. UBSan
# would object to pointers past the end of a tile, which the kernels form but do not follow.
target_compile_options(onnxq_cuda PRIVATE --param=asan-stack=0 -fno-sanitize=undefined)
set_source_files_properties(simt.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)
set_source_files_properties(${emulator} PROPERTIES COMPILE_FLAGS -O2)
# It runs where it is built, and has much use for wide vectors and float16 conversions.
set_source_files_properties(instructions.cc PROPERTIES COMPILE_OPTIONS -march=native)
# constants.cc takes its name, and calls it.
set_source_files_properties(${kernel_dir}/matmul.cu PROPERTIES COMPILE_DEFINITIONS matmul=launch_matmul)

# Just the C entry point over these kernels, which is much quicker to build than the whole library.
file(GLOB entry CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/entry/*.cc)
add_library(onnxq_without_cpu SHARED EXCLUDE_FROM_ALL ${entry} no_cpu.cc)
target_link_libraries(onnxq_without_cpu PRIVATE onnxq_cuda Threads::Threads)
target_compile_definitions(onnxq_without_cpu PRIVATE
  ONNXQ_WITH_CUDA ONNXQ_CUDA_ARCHITECTURES="emulated")
