if(default_architectures)
  # Code for x.0 also runs on x.y. Cards with no code here compile the PTX of sm_90.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
string(REPLACE "-real" "" architectures "${architectures}")

add_kernel_module(_cuda_kernels module.cc device.cu ${cuda_handlers})
target_compile_definitions(_cuda_kernels PRIVATE JAX_DCN_ARCHITECTURES="sm ${architectures}"
                           JAX_DCN_HAS_CARDS)
target_compile_options(_cuda_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
# cuda_fp16.h includes CCCL's <nv/target>, which pip's nvcc comes without. A toolkit's own wins.
find_path(cccl_headers nv/target PATHS ${nvidia_wheels} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
if(cccl_headers)
  target_compile_options(_cuda_kernels PRIVATE
                         "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-idirafter${cccl_headers}>")
endif()
# With a static runtime, the module imports on a machine with no driver.
set_target_properties(_cuda_kernels PROPERTIES CUDA_RUNTIME_LIBRARY Static)
install(TARGETS _cuda_kernels LIBRARY DESTINATION jax_dcn)
