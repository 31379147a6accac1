# The CUDA kernels and handlers, compiled as C++ against this folder's stand-ins for CUDA's headers.
set_source_files_properties(${cuda_handlers} PROPERTIES LANGUAGE CXX)
add_kernel_module(_cuda_host "${PROJECT_SOURCE_DIR}/cuda/module.cc" ${cuda_handlers} runtime.cc)
target_include_directories(_cuda_host BEFORE PRIVATE .)
target_compile_definitions(_cuda_host PRIVATE JAX_DCN_ARCHITECTURES="host")
# As on a card, the kernels read shared memory as several types.
target_compile_options(_cuda_host PRIVATE -fno-strict-aliasing)
# The fibres' jumps would trip a shadow stack.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(_cuda_host PRIVATE -fcf-protection=none)
endif()
