# Tests of the CUDA back end's own source, compiled as C++ over the emulator.
enable_language(CXX)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
set(cxx_flags -std=gnu++17 -mf16c -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas
              -Wno-narrowing)
add_library(emulated_cuda OBJECT ${PROJECT_SOURCE_DIR}/src/backend/open.c emulator.cpp
                                 tensor_cores.cpp ${cuda_sources})
target_include_directories(emulated_cuda BEFORE PRIVATE .)
target_compile_definitions(emulated_cuda PRIVATE GLOAM_CUDA)
target_compile_options(emulated_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
if(NOT CMAKE_CXX_COMPILER_LAUNCHER) # ccache does not cache what uses a precompiled header.
  target_precompile_headers(emulated_cuda PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}/precompiled.h>)
endif()
set_source_files_properties(tensor_cores.cpp PROPERTIES COMPILE_OPTIONS -mfma SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(emulated_cuda PUBLIC test_support fibers)

# Single operations, and whole passes of the smallest models.
foreach(name kernels few_rows segments grouped hybrid vision split split_bits)
  add_executable(test_emulated_${name} ../unit/test_${name}.c)
  target_link_libraries(test_emulated_${name} PRIVATE emulated_cuda)
endforeach()
add_test(NAME test_emulated_kernels COMMAND test_emulated_kernels cuda)
add_test(NAME test_emulated_few_rows COMMAND test_emulated_few_rows
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME test_emulated_segments COMMAND test_emulated_segments)
add_test(NAME test_emulated_grouped COMMAND test_emulated_grouped "*cuda*"
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME test_emulated_hybrid COMMAND test_emulated_hybrid "*cuda"
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME test_emulated_vision COMMAND test_emulated_vision "*cuda"
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME test_emulated_split COMMAND test_emulated_split
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME test_emulated_split_bits COMMAND test_emulated_split_bits)
set_tests_properties(test_emulated_kernels test_emulated_grouped PROPERTIES COST 100)

# The decoders alone; machines whose card is missing, broken or unusual; and real cards' limits.
foreach(name tiles machines cards)
  add_executable(test_emulated_${name} test_${name}.cpp)
  target_include_directories(test_emulated_${name} BEFORE PRIVATE .)
  target_compile_options(test_emulated_${name} PRIVATE ${cxx_flags})
  target_link_libraries(test_emulated_${name} PRIVATE emulated_cuda)
  add_test(NAME test_emulated_${name} COMMAND test_emulated_${name})
endforeach()
