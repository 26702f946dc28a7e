# The Metal back end's own host code and kernel source, over an emulator. Only clang compiles the
# kernels, whichever compiler builds the rest.
find_program(CLANG clang REQUIRED)
set(kernels_object ${CMAKE_CURRENT_BINARY_DIR}/kernels.o)
add_custom_command(OUTPUT ${kernels_object}
  COMMAND ${CLANG} -x clcpp -cl-std=clc++ -cl-no-stdinc -cl-single-precision-constant
          -O2 -fPIC -mavx2 -mfma -mf16c -fno-strict-aliasing
          -fsanitize=alignment -fsanitize-trap=alignment
          -Wall -Wextra -Wshadow -Wno-unused-parameter -Wno-unknown-attributes
          $<$<BOOL:${GLOAM_WERROR}>:-Werror>
          -I${metal_generated} -I${CMAKE_CURRENT_SOURCE_DIR}
          -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.clcpp -o ${kernels_object}
  DEPENDS kernels.clcpp metal_stdlib emulator.h gloam_metal ${metal_generated}/kernels.metal
  COMMAND_EXPAND_LISTS VERBATIM)

# The sanitizers watch the host code, and know nothing of fibers' stacks.
set_source_files_properties(threads.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
add_library(emulated_metal OBJECT ${PROJECT_SOURCE_DIR}/src/backend/open.c gpu.c threads.c)
add_custom_target(emulated_kernels DEPENDS ${kernels_object})
add_dependencies(emulated_metal emulated_kernels)
target_compile_definitions(emulated_metal PRIVATE GLOAM_METAL)
target_link_libraries(emulated_metal PUBLIC gloam_core fibers
                      INTERFACE $<TARGET_OBJECTS:gloam_metal> ${kernels_object})

add_executable(metal_emulator_program)
target_link_libraries(metal_emulator_program PRIVATE emulated_metal gloam_program)
set_target_properties(metal_emulator_program PROPERTIES
  OUTPUT_NAME gloam RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/metal-emulator)

# The tests of every back end, and Metal's own. Each is given a filter.
function(add_metal_test source filter)
  get_filename_component(name ${source} NAME_WE)
  string(REPLACE test_ test_metal_ name ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE emulated_metal test_support)
  add_test(NAME ${name} COMMAND ${name} ${filter} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES COST 10)
endfunction()
add_metal_test(../unit/test_kernels.c metal)
add_metal_test(../unit/test_grouped.c *metal*)
add_metal_test(test_emulator.c "")
add_metal_test(test_host.c "")
add_metal_test(test_limits.c "")
if(NOT GLOAM_SANITIZE)
  add_metal_test(test_fixtures.c "")
  add_metal_test(../unit/test_hybrid.c *metal)
  add_metal_test(../unit/test_vision.c *metal)
  add_metal_test(../unit/test_speculation.c draft_logits*metal*)
endif()

# With and without the residency sets of the newer SDK.
foreach(sdk 14 15)
  add_test(NAME metal_objective_c_${sdk}
    COMMAND ${CLANG} -target arm64-apple-macos13 -fobjc-arc -fsyntax-only -Wall -Wextra -Werror
            -nostdlibinc -isystem tests/metal_emulator/sdk -D__MAC_OS_X_VERSION_MAX_ALLOWED=${sdk}0000
            -Iinclude -Isrc src/backend/metal/gpu.m
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
