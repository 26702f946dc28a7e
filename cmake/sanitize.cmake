# AddressSanitizer and UndefinedBehaviorSanitizer on everything. Warnings are left to the plain
# build, since instrumented code sets off false ones.
add_compile_options(-g1 -w -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)

# Tests spend next to no time in these folders, which compile twice as fast unoptimised.
set(cold_sources api cli cluster engine executor hub runtime server)
list(TRANSFORM cold_sources REPLACE ".+" "src/\\0/*.c")
file(GLOB_RECURSE cold_sources ${cold_sources})
set_property(SOURCE ${cold_sources} APPEND PROPERTY COMPILE_OPTIONS -Og)

# Fully instrumented kernels are ten times slower, and whole models spend their time in this
# machine's best set. So in the library, only that set's stores are checked. The tests of kernels
# link a copy with every check (tests/CMakeLists.txt).
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  include(CheckCSourceRuns)
  check_c_source_runs("int main(void) { return !__builtin_cpu_supports(\"avx512vnni\"); }"
                      host_has_avx512)
  if(host_has_avx512)
    set(best_kernels avx512)
  else()
    set(best_kernels avx2)
    # These can never run here.
    set_property(SOURCE src/backend/cpu/kernels/avx512.c APPEND PROPERTY COMPILE_OPTIONS
      -O0 -g0 -fno-sanitize=all)
  endif()
  set_property(SOURCE src/backend/cpu/kernels/${best_kernels}.c APPEND PROPERTY COMPILE_OPTIONS
    -DKEEP_SPECIALISED -fno-sanitize=undefined -fno-sanitize-address-use-after-scope
    --param=asan-instrument-reads=0 --param=asan-stack=0)
endif()
