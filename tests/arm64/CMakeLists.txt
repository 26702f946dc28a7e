# The CPU back end and its conformance suite, cross-compiled and run under QEMU.
find_program(ARM64_CC aarch64-linux-gnu-gcc REQUIRED)
find_program(ARM64_QEMU qemu-aarch64 REQUIRED)

set(patterns base/*.c base/os/*.c base/os/posix/*.c quant/*.c backend/*.c backend/cpu/*.c backend/cpu/kernels/*.c
  ops/*.c check/*.c text/sampling.c)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/src/)
file(GLOB sources CONFIGURE_DEPENDS ${patterns} conform.c)
list(FILTER sources EXCLUDE REGEX "/(backend/open|self_test|model|masked|watch|timing|search|digest|sha|line_editor|socket|library|avx2|avx512)\\.c$")

# Optimising a set takes longer than its few cases here, and i8mm is nearly the same source.
set(portable_flags -O0)
list(APPEND dotprod_flags -O0)
foreach(source ${sources})
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
  string(MAKE_C_IDENTIFIER ${path} object)
  get_filename_component(name ${source} NAME_WE)
  add_custom_command(OUTPUT ${object}.o DEPENDS ${source} DEPFILE ${object}.d
    COMMAND ${CMAKE_C_COMPILER_LAUNCHER} ${ARM64_CC} -std=gnu11 -O2 ${c_flags} ${${name}_flags}
      $<$<BOOL:${GLOAM_WERROR}>:-Werror> -D_GNU_SOURCE -I${PROJECT_SOURCE_DIR}/include
      -I${PROJECT_SOURCE_DIR}/src -MD -c ${source} -o ${object}.o
    COMMAND_EXPAND_LISTS COMMENT "Building ${path} for arm64")
  list(APPEND objects ${object}.o)
endforeach()
add_custom_command(OUTPUT conform DEPENDS ${objects}
  COMMAND ${ARM64_CC} -static -o conform ${objects} -lm -pthread)
add_custom_target(arm64_conform ALL DEPENDS conform)

# Each processor has only what its variant needs, so a newer instruction would stop the test.
# The two NEON sets differ only in the product of several inputs, which decode cases reach too.
add_test(NAME arm64_i8mm COMMAND ${ARM64_QEMU} -cpu max conform i8mm 12)
add_test(NAME arm64_dotprod COMMAND ${ARM64_QEMU} -cpu neoverse-n1 conform dotprod 12 "project decode")
add_test(NAME arm64_portable COMMAND ${ARM64_QEMU} -cpu cortex-a53 conform portable 12 "project decode Q4_K")
set_tests_properties(arm64_i8mm PROPERTIES COST 10)

# Those leave out the longer cases, which have more rows of the same kernels. This runs them too.
add_custom_target(arm64_check USES_TERMINAL
  COMMAND ${ARM64_QEMU} -cpu max conform i8mm inf
  COMMAND ${ARM64_QEMU} -cpu neoverse-n1 conform dotprod inf "project")
add_dependencies(arm64_check arm64_conform)
