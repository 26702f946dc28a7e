# The C enums and structs that kernels share with the host, so that each is written only once.
# The including script defines add_definition(KIND BODY NAME), which appends to `text`.

# Passes on each enum and struct of a header that matches the pattern.
function(add_definitions_of path pattern)
  file(READ "${ROOT}/src/${path}" rest)
  string(REGEX REPLACE "/\\*([^*]|\\*+[^*/])*\\*+/" "" rest "${rest}")
  while(rest MATCHES "(enum|struct) {([^{}]*)} *([a-z_]*);(.*)")
    set(kind ${CMAKE_MATCH_1})
    set(body "${CMAKE_MATCH_2}")
    set(name "${CMAKE_MATCH_3}")
    set(rest "${CMAKE_MATCH_4}")
    if("${body} ${name}" MATCHES "${pattern}")
      add_definition(${kind} "${body}" "${name}")
    endif()
  endwhile()
  set(text "${text}" PARENT_SCOPE)
endfunction()

add_definitions_of(quant/tensor_type.h " tensor_type$")
add_definitions_of(text/sampling.h " sampling$|TOKEN_NOT_FINITE")
add_definitions_of(ops/ops.h "PAGE_ROWS =|LINEAR_QUERIES,|MIXING_PRE =| streams_step$")
add_definitions_of(ops/states.h "LOG_DECAY| head_state$")
file(STRINGS "${ROOT}/src/ops/states.h" eps REGEX "^#define LINEAR_NORM_EPS")
string(APPEND text "${eps}\n")
