# The library gnorm_cuda. This file is included, since a language must be enabled at the top level.
set(GNORM_CUDA AUTO CACHE STRING "AUTO (if nvcc is found), ON, OFF or EMULATE (kernels on the CPU)")
string(TOUPPER "${GNORM_CUDA}" cuda_mode)
if(NOT cuda_mode MATCHES "^(AUTO|ON|OFF|EMULATE)$")
  message(FATAL_ERROR "GNORM_CUDA is '${GNORM_CUDA}', but must be AUTO, ON, OFF or EMULATE")
endif()

if(cuda_mode MATCHES "AUTO|ON")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  endif()
  if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
    set(cuda_mode ON)
  elseif(cuda_mode STREQUAL "ON")
    message(FATAL_ERROR "GNORM_CUDA is ON, but no working nvcc 12 or later was found")
  else()
    set(cuda_mode OFF)
  endif()
endif()
message(STATUS "gnorm: CUDA is ${cuda_mode}")
if(cuda_mode STREQUAL "OFF")
  return()
endif()

# Files with no kernel are .cpp, so that they are compiled once and not once per architecture.
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS
  ${CMAKE_CURRENT_LIST_DIR}/*.cu ${CMAKE_CURRENT_LIST_DIR}/engine/*.cpp)

if(cuda_mode STREQUAL "EMULATE")
  include(${CMAKE_CURRENT_LIST_DIR}/emulation/CMakeLists.txt)
  add_emulated_library(gnorm_cuda)
  include(${PROJECT_SOURCE_DIR}/tests/native/CMakeLists.txt)
else()
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
    foreach(architecture 75 80 86 87 89 90 120)
      if(known MATCHES "sm_${architecture}[^0-9]")
        string(REPLACE 90 90a architecture ${architecture})  # with Hopper's warp-group products
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
        
      endif()
    endforeach()
    list(APPEND CMAKE_CUDA_ARCHITECTURES 80-virtual)  # any later GPU can compile this for itself
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)

  add_library(gnorm_cuda STATIC ${cuda_sources})
  target_compile_options(gnorm_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--threads=0;-Xfatbin=-compress-all>")
  # The static runtime opens the driver at its first call, so the extension loads without one.
  target_link_libraries(gnorm_cuda PUBLIC gnorm_core CUDA::cudart_static)
  target_compile_definitions(gnorm_cuda PUBLIC GNORM_CUDA)
endif()
