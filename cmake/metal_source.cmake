# Joins the Metal kernels, and the definitions that they share with the host, into one source,
# since Metal's compiler finds no files at run time. Writes it as kernels.metal and as source.c.
# Usage: cmake -DROOT=CHECKOUT -DOUT=FOLDER -P metal_source.cmake

cmake_minimum_required(VERSION 3.22)
set(text "#include <metal_stdlib>\nusing namespace metal;\n")

function(add_definition kind body name)
  if(name)
    set(kind "typedef ${kind}")
  endif()
  set(text "${text}${kind} {${body}} ${name};\n" PARENT_SCOPE)
endfunction()

# Without its includes, and with its tables in constant memory.
function(add_file path)
  file(READ "${ROOT}/src/${path}" body)
  string(REGEX REPLACE "#include [^\n]*" "" body "${body}")
  string(REPLACE "\nconst " "\nconstant " body "${body}")
  set(text "${text}#line 1 \"${path}\"\n${body}" PARENT_SCOPE)
endfunction()

include(${CMAKE_CURRENT_LIST_DIR}/shared_definitions.cmake)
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
