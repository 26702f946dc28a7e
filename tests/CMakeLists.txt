pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC gloam_core PkgConfig::CMOCKA)

# Each C file of unit/, and of posix/ or windows/, is one cmocka program, run from the root of the checkout.
file(GLOB test_sources CONFIGURE_DEPENDS unit/test_*.c ${system}/test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -Og) # It compiles in a third of the time.
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

target_sources(test_regions PRIVATE ../src/cluster/pipeline.c) # with a link of its own
target_sources(test_registry PRIVATE ../src/backend/open.c)
target_compile_definitions(test_registry PRIVATE GLOAM_CUDA GLOAM_METAL)
target_link_libraries(test_request_tables PRIVATE gloam_server)

# These spend their time in the reference, whose two innermost loops are nine times slower under the
# sanitizers. They get plain copies of those files; every other program checks them in full.
if(GLOAM_SANITIZE)
  add_library(plain_arithmetic OBJECT ../src/ops/reference.c ../src/quant/decode.c)
  target_compile_options(plain_arithmetic PRIVATE -O3 -fno-sanitize=all)
  target_link_libraries(plain_arithmetic PRIVATE gloam_core)
  foreach(name batches check_model goldens kernels regions speculation suite_catches)
    target_link_libraries(test_${name} PRIVATE plain_arithmetic)
  endforeach()
endif()

# The library's copy of the best kernels has only some of the checks (cmake/sanitize.cmake).
if(best_kernels)
  add_library(checked_kernels OBJECT ../src/backend/cpu/kernels/${best_kernels}.c)
  target_compile_options(checked_kernels PRIVATE ${${best_kernels}_flags})
  target_link_libraries(checked_kernels PRIVATE gloam_core)
  foreach(name kernels cpu grouped hybrid)
    target_link_libraries(test_${name} PRIVATE checked_kernels)
  endforeach()
endif()

# The longest start first.
set_tests_properties(test_goldens test_speculation test_check_model test_kernels PROPERTIES COST 10)

if(has_vulkan)
  add_subdirectory(vulkan)
endif()

option(GLOAM_FUZZ "Link the fuzz targets with libFuzzer; needs Clang and GLOAM_SANITIZE" OFF)
if(NOT WIN32)
  add_subdirectory(fuzz)
endif()

if(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(can_emulate ON)
  add_library(fibers STATIC fibers/fiber.c)
  target_include_directories(fibers PUBLIC .)
  add_subdirectory(metal_emulator)
endif()

# The emulator's fibers switch stacks behind the sanitizers' backs.
option(GLOAM_CUDA_EMULATOR "Test the CUDA kernels on the CPU" ON)
if(GLOAM_CUDA_EMULATOR AND can_emulate AND NOT GLOAM_SANITIZE)
  add_subdirectory(cuda_emulator)
endif()

option(GLOAM_ARM64_EMULATOR "Test the NEON kernels under QEMU" ON)
if(GLOAM_ARM64_EMULATOR AND can_emulate AND NOT GLOAM_SANITIZE)
  add_subdirectory(arm64)
endif()
