cmake_minimum_required(VERSION 3.24)
# No language yet: without a compiler the package still installs, and runs on jnp.
project(jax_dcn LANGUAGES NONE)

set(JAX_DCN_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON (or fail) or OFF")
set(JAX_DCN_CPU AUTO CACHE STRING "Build the CPU kernels: AUTO, ON (or fail) or OFF")

include(cmake/skipped.cmake)

function(skip_or_fail option reason)
  if(${option} STREQUAL "AUTO")
    string(REPLACE "JAX_DCN_" "" platform ${option})
    record_skipped(${platform} "${reason}" "${PROJECT_BINARY_DIR}/skipped" note)
    install(FILES "${note}" DESTINATION jax_dcn)
  elseif(${option})
    message(FATAL_ERROR "${option} is ON, but ${reason}.")
  endif()
  set(${option} OFF PARENT_SCOPE)
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_or_fail(JAX_DCN_CPU "no C++ compiler was found")
  skip_or_fail(JAX_DCN_CUDA "no C++ compiler was found")
  return()
endif()
enable_language(CXX)
if(MSVC)
  skip_or_fail(JAX_DCN_CPU "the kernels need GCC or Clang")
  skip_or_fail(JAX_DCN_CUDA "the kernels need GCC or Clang")
  return()
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  skip_or_fail(JAX_DCN_CPU "Python's headers were not found")
  skip_or_fail(JAX_DCN_CUDA "Python's headers were not found")
  return()
endif()

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(jaxlib_path "import jaxlib; print(jaxlib.__path__[0])")
ask_python(jaxlib_version "import jaxlib.version; print(jaxlib.version.__version__)")
if(NOT pybind11_DIR)
  ask_python(pybind11_DIR "import pybind11; print(pybind11.get_cmake_dir())")
endif()
find_package(pybind11 CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# CXXFLAGS and LDFLAGS may ask for fast maths. Compiled so, the kernels would not see a NaN. Linked
# so, a module would flush subnormals to zero in the whole process. The last flags on a line win, and
# only another -O undoes -Ofast.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>)
link_libraries(-fno-fast-math -fno-unsafe-math-optimizations -O2)
include_directories(.)
include_directories(SYSTEM "${jaxlib_path}/include")

# No link-time optimisation, which could mix the instruction sets of the CPU kernels.
function(add_kernel_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_compile_definitions(${name} PRIVATE JAX_DCN_MODULE=${name}
                             JAX_DCN_JAXLIB_VERSION="${jaxlib_version}")
endfunction()

# The tests' host build compiles these too.
set(cuda_handlers backward.cu convolve.cu forward.cu handlers.cu ordered.cu separable.cu)
list(TRANSFORM cuda_handlers PREPEND "${PROJECT_SOURCE_DIR}/cuda/")

if(JAX_DCN_CPU)
  add_subdirectory(cpu)
endif()

if(JAX_DCN_CUDA)
  include(cmake/find_nvcc.cmake)
endif()
if(JAX_DCN_CUDA STREQUAL "AUTO")
  include(cmake/optional_cuda.cmake)
elseif(JAX_DCN_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(default_architectures TRUE)
    set(CMAKE_CUDA_ARCHITECTURES 75-real)
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
    message(FATAL_ERROR "error: nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.1")
  endif()
  add_subdirectory(cuda)
endif()

# Tests add a folder of their own targets here, which are never installed.
if(JAX_DCN_TEST_TARGETS)
  add_subdirectory("${JAX_DCN_TEST_TARGETS}" tests)
endif()
