# The CPU kernels: generic/ compiled once for each instruction set in isa/.
add_library(onnxq_cpu OBJECT kernels.cc isa/portable.cc)
target_include_directories(onnxq_cpu PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/../include)
target_compile_features(onnxq_cpu PUBLIC cxx_std_17)
set_target_properties(onnxq_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# No contraction keeps the activation grids exact. The other two flags change no result, and let
# loops with rounding and selects vectorize.
target_compile_options(onnxq_cpu PRIVATE
  -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)

if(ONNXQ_CUDA_SOURCE_DIR)
  # The emulator's tests are not about these kernels, and are spared the other sets' compile time.
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(onnxq_cpu PRIVATE isa/avx2.cc isa/avx512_vnni.cc)
  target_compile_definitions(onnxq_cpu PRIVATE ONNXQ_X86_KERNELS)
  set(avx2_flags -mavx2 -mfma -mf16c)
  if(NOT DEFINED ONNXQ_AVX512_FLAGS)  # the tests have flags that emulate it
    set(ONNXQ_AVX512_FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  endif()
  set(avx512_flags ${avx2_flags} ${ONNXQ_AVX512_FLAGS})
  set_source_files_properties(isa/avx2.cc PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(isa/avx512_vnni.cc PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_sources(onnxq_cpu PRIVATE isa/neon.cc)
  target_compile_definitions(onnxq_cpu PRIVATE ONNXQ_ARM_KERNELS)
  set_source_files_properties(isa/neon.cc PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
endif()
