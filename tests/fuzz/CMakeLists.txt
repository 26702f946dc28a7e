# With GLOAM_FUZZ these are libFuzzer's programs; without it they only replay their seeds.
set(targets gguf safetensors tokenizer calls schema grammar request cache image)

add_library(fuzz_support STATIC support.c)
target_include_directories(fuzz_support PUBLIC ..)
target_link_libraries(fuzz_support PUBLIC gloam_server)
foreach(kind gguf json)
  add_library(mutate_${kind} OBJECT mutate_${kind}.c)
  target_link_libraries(mutate_${kind} PRIVATE fuzz_support)
endforeach()

add_test(NAME fuzz_seeds COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/seeds.py .)
set_tests_properties(fuzz_seeds PROPERTIES FIXTURES_SETUP seeds)
add_custom_target(fuzzers)
foreach(name ${targets})
  add_executable(fuzz_${name} ${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
  add_dependencies(fuzzers fuzz_${name})
  if(NOT GLOAM_FUZZ)
    add_test(NAME fuzz_${name} COMMAND sh -c "./fuzz_${name} seeds/${name}/*")
    set_tests_properties(fuzz_${name} PROPERTIES FIXTURES_REQUIRED seeds)
  endif()
endforeach()

if(NOT GLOAM_FUZZ)
  target_sources(fuzz_support PRIVATE replay.c)
  return()
endif()

target_link_options(fuzz_support INTERFACE -fsanitize=fuzzer)
target_link_libraries(fuzz_gguf PRIVATE mutate_gguf)
foreach(name safetensors schema request)
  target_link_libraries(fuzz_${name} PRIVATE mutate_json)
endforeach()

# Counting the branches of arithmetic would only slow the search.
file(GLOB_RECURSE guiding ${PROJECT_SOURCE_DIR}/src/*.c)
list(FILTER guiding INCLUDE REGEX "/src/(format|text|model|engine|runtime|server|vision)/")
set_property(SOURCE ${guiding} DIRECTORY ${PROJECT_SOURCE_DIR}
  APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)

# Clang takes many minutes over unrolled kernels with both sanitizers, so these have only ASan.
file(GLOB kernels ${PROJECT_SOURCE_DIR}/src/backend/cpu/kernels/*.c
  ${PROJECT_SOURCE_DIR}/src/quant/search/*.c)
set_property(SOURCE ${kernels} DIRECTORY ${PROJECT_SOURCE_DIR}
  APPEND PROPERTY COMPILE_OPTIONS -O1 -fno-sanitize=undefined)
