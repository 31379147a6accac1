add_kernel_module(_cpu_kernels module.cc handlers.cc workers.cc)

# The linker keeps the first copy of a template that several variants share, such as one of the
# standard library's. So they are added from the oldest instruction set to the newest.
function(add_variant name)
  add_library(${name} OBJECT variant.cc)
  target_compile_definitions(${name} PRIVATE JAX_DCN_VARIANT=${name})
  target_compile_options(${name} PRIVATE -Wall -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_link_libraries(_cpu_kernels PRIVATE ${name})
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_variant(avx2 -mavx2 -mfma)
  add_variant(avx512 -mavx2 -mfma -mavx512f -mavx512vl -mavx512dq -mavx512bw)
  target_compile_definitions(_cpu_kernels PRIVATE JAX_DCN_X86_VARIANTS)
endif()
install(TARGETS _cpu_kernels LIBRARY DESTINATION jax_dcn)
