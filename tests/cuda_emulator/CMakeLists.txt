# The conformance suite on the CUDA back end's own source, compiled as C++ over the emulator.
enable_language(CXX)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
set(cxx_flags -std=gnu++17 -mf16c -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas
              -Wno-narrowing)
add_executable(test_emulated_cuda ../unit/test_kernels.c ${PROJECT_SOURCE_DIR}/src/backend/open.c
                                  emulator.cpp ${cuda_sources})
target_include_directories(test_emulated_cuda BEFORE PRIVATE .)
target_compile_definitions(test_emulated_cuda PRIVATE GLOAM_CUDA)
target_compile_options(test_emulated_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
target_link_libraries(test_emulated_cuda PRIVATE test_support)
add_test(NAME test_emulated_cuda COMMAND test_emulated_cuda cuda)
