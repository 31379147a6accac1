if(default_architectures)
  # Code for x.0 also runs on x.y. Cards with no code here compile the PTX of sm_90.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
string(REPLACE "-real" "" architectures "${architectures}")

add_kernel_module(_cuda_kernels module.cc handlers.cu)
target_compile_definitions(_cuda_kernels PRIVATE JAX_DCN_ARCHITECTURES="sm ${architectures}")
target_compile_options(_cuda_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
# With a static runtime, the module imports on a machine with no driver.
set_target_properties(_cuda_kernels PROPERTIES CUDA_RUNTIME_LIBRARY Static)
install(TARGETS _cuda_kernels LIBRARY DESTINATION jax_dcn)
