# Each .cu file here is a program that runs emulated kernels under ThreadSanitizer, and a test of
# ctest. The target native_tests builds them.
add_emulated_library(gnorm_cuda_checked EXCLUDE_FROM_ALL)
set(sanitizers -fsanitize=thread,alignment -fno-sanitize-recover=alignment)
target_compile_options(gnorm_cuda_checked PUBLIC ${sanitizers} -g1 -O1)
target_link_options(gnorm_cuda_checked PUBLIC ${sanitizers})
target_compile_definitions(gnorm_cuda_checked PRIVATE GNORM_THREAD_SANITIZER)

enable_testing()
add_custom_target(native_tests)
file(GLOB native_tests CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu)
set_source_files_properties(${native_tests} PROPERTIES LANGUAGE CXX)
foreach(source ${native_tests})
  cmake_path(GET source STEM name)
  add_executable(check_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(check_${name} PRIVATE gnorm_cuda_checked)
  add_dependencies(native_tests check_${name})
  add_test(NAME ${name} COMMAND check_${name})
endforeach()

# Without either of its barriers, the kernel in barriers.cu must be caught.
foreach(barrier syncthreads syncwarp)
  add_test(NAME missing_${barrier} COMMAND check_barriers ${barrier})
  set_tests_properties(missing_${barrier} PROPERTIES
    PASS_REGULAR_EXPRESSION "SUMMARY: ThreadSanitizer: data race [^\n]*barriers.cu")
endforeach()

# This one needs a model file, so pytest runs it.
add_executable(run_engine EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/programs/run_engine.cpp)
target_link_libraries(run_engine PRIVATE gnorm_cuda_checked)
add_dependencies(native_tests run_engine)
