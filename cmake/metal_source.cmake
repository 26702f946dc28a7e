# Joins the Metal kernels, and the definitions that they share with the host, into one source,
# since Metal's compiler finds no files at run time. Writes it as kernels.metal and as source.c.
# Usage: cmake -DROOT=CHECKOUT -DOUT=FOLDER -P metal_source.cmake

set(text "#include <metal_stdlib>\nusing namespace metal;\n")

# The part of a C header that matches the pattern.
function(add_definition path pattern)
  file(READ "${ROOT}/src/${path}" header)
  string(REGEX MATCH "${pattern}" definition "${header}")
  if(NOT definition)
    message(FATAL_ERROR "src/${path} no longer matches ${pattern}")
  endif()
  set(text "${text}${definition}\n" PARENT_SCOPE)
endfunction()

# Without its includes, and with its tables in constant memory.
function(add_file path)
  file(READ "${ROOT}/src/${path}" body)
  string(REGEX REPLACE "#include [^\n]*" "" body "${body}")
  string(REPLACE "\nconst " "\nconstant " body "${body}")
  set(text "${text}#line 1 \"${path}\"\n${body}" PARENT_SCOPE)
endfunction()

add_definition(quant/tensor_type.h "typedef enum {[^}]*} tensor_type;")
add_definition(text/sampling.h "typedef struct {[^}]*} sampling;")
add_definition(text/sampling.h "enum { TOKEN_NOT_FINITE[^}]*};")
add_definition(ops/ops.h "enum {[^}]*PAGE_ROWS[^}]*};")
add_definition(ops/ops.h "enum { LINEAR_QUERIES[^}]*};")
add_definition(ops/ops.h "enum { MIXING_PRE[^}]*};")
add_definition(ops/ops.h "typedef enum {[^}]*} streams_step;")
add_definition(ops/states.h "#define LINEAR_NORM_EPS[^\n]*")
add_definition(ops/states.h "enum { LOG_DECAY[^}]*};")
add_definition(ops/states.h "typedef struct {[^}]*} head_state;")
foreach(path quant/blocks.h quant/codebooks.c backend/shaders/arguments.h backend/metal/arguments.h)
  add_file(${path})
endforeach()
foreach(name common decoders encoders rows matvec matmul route heads attention indexer linear streams
    sample)
  add_file(backend/metal/kernels/${name}.metal)
endforeach()

file(WRITE "${OUT}/kernels.metal" "${text}")
string(HEX "${text}" digits)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
file(WRITE "${OUT}/source.c" "const char metal_source[] = {${bytes}0};\n")
