# The CPU kernels: generic/ compiled once for each instruction set in isa/.
add_library(onnxq_cpu OBJECT kernels.cc isa/portable.cc)
target_include_directories(onnxq_cpu PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/../include)
target_compile_features(onnxq_cpu PUBLIC cxx_std_17)
set_target_properties(onnxq_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# No contraction keeps the activation grids exact. The other two flags change no result, and let
# loops with rounding and selects vectorize.
target_compile_options(onnxq_cpu PRIVATE
  -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)

include(CheckCXXCompilerFlag)
if(ONNXQ_CUDA_SOURCE_DIR)
  # The emulator's tests are not about these kernels, and are spared the other sets' compile time.
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(onnxq_cpu PRIVATE ONNXQ_X86_KERNELS)
  set(avx_vnni_flags -mavxvnni)
  set(avx512_bw_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_vnni_flags ${avx512_bw_flags} -mavx512vnni)
  set(x86_sets avx2 avx512_vnni)
  if(NOT ONNXQ_SANITIZE)  # these two read and write as those above do, and instrument slowly
    check_cxx_compiler_flag(${avx_vnni_flags} ONNXQ_COMPILES_AVX_VNNI)  # GCC 11, Clang 12
    list(APPEND x86_sets avx512_bw)
    if(ONNXQ_COMPILES_AVX_VNNI)
      list(APPEND x86_sets avx_vnni)
    endif()
  endif()
  foreach(name ${x86_sets})
    string(TOUPPER ONNXQ_${name}_KERNELS macro)
    set_property(SOURCE kernels.cc APPEND PROPERTY COMPILE_DEFINITIONS ${macro})
    if(DEFINED ONNXQ_EMULATE_${name})  # the tests have flags that emulate a set
      set(${name}_flags ${ONNXQ_EMULATE_${name}})
    endif()
    target_sources(onnxq_cpu PRIVATE isa/${name}.cc)
    set_property(SOURCE isa/${name}.cc PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c ${${name}_flags})
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_sources(onnxq_cpu PRIVATE isa/neon.cc)
  target_compile_definitions(onnxq_cpu PRIVATE ONNXQ_ARM_KERNELS)
  set_source_files_properties(isa/neon.cc PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
  # GCC's early scheduling spills the sums, which nearly doubles a product's instructions.
  target_compile_options(onnxq_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set(i8mm_flags -march=armv8.2-a+dotprod+i8mm)
  check_cxx_compiler_flag(${i8mm_flags} ONNXQ_COMPILES_I8MM)  # GCC 10, Clang 11
  if(ONNXQ_COMPILES_I8MM AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_sources(onnxq_cpu PRIVATE isa/i8mm.cc)
    set_property(SOURCE kernels.cc APPEND PROPERTY COMPILE_DEFINITIONS ONNXQ_I8MM_KERNELS)
    set_source_files_properties(isa/i8mm.cc PROPERTIES COMPILE_OPTIONS ${i8mm_flags})
  endif()
endif()
