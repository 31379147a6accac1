add_kernel_module(_cpu_kernels module.cc handlers.cc workers.cc)

# The linker keeps the first copy of a template that several variants share, such as one of the
# standard library's. So they are added from the oldest instruction set to the newest.
function(add_variant name)
  add_library(${name} OBJECT variant.cc)
  target_compile_definitions(${name} PRIVATE JAX_DCN_VARIANT=${name})
  target_compile_options(${name} PRIVATE -Wall -Wno-maybe-uninitialized -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_link_libraries(_cpu_kernels PRIVATE ${name})
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_variant(avx2 -mavx2 -mfma)
  set(avx512_flags -mavx2 -mfma -mavx512f -mavx512vl -mavx512dq -mavx512bw)
  add_variant(avx512 ${avx512_flags})
  target_compile_definitions(_cpu_kernels PRIVATE JAX_DCN_X86_VARIANTS)
  if(CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
     OR CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16)
    # Its products read pairs of bfloat16 as floats.
    add_variant(avx512_bf16 ${avx512_flags} -mavx512bf16 -DJAX_DCN_BFLOAT -fno-strict-aliasing)
    target_compile_definitions(_cpu_kernels PRIVATE JAX_DCN_BFLOAT_VARIANT)
  endif()
endif()
install(TARGETS _cpu_kernels LIBRARY DESTINATION jax_dcn)
