# The Metal back end, built in on Apple silicon. Elsewhere tests/metal_emulator builds its sources.
if(APPLE AND CMAKE_SYSTEM_PROCESSOR STREQUAL arm64)
  set(has_metal ON)
endif()
option(GLOAM_METAL "Build the Metal back end" ${has_metal})

set(metal_generated ${PROJECT_BINARY_DIR}/metal)
file(GLOB metal_sources CONFIGURE_DEPENDS src/backend/metal/*.c)
file(GLOB metal_kernels CONFIGURE_DEPENDS src/backend/metal/kernels/*.metal)
add_custom_command(OUTPUT ${metal_generated}/kernels.metal ${metal_generated}/source.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUT=${metal_generated}
          -P ${CMAKE_CURRENT_LIST_DIR}/metal_source.cmake
  DEPENDS ${metal_kernels} cmake/metal_source.cmake src/backend/shaders/arguments.h src/ops/ops.h
          src/ops/states.h src/quant/blocks.h src/quant/codebooks.c src/quant/tensor_type.h
          src/text/sampling.h src/backend/metal/arguments.h cmake/shared_definitions.cmake
  VERBATIM)
add_library(gloam_metal OBJECT EXCLUDE_FROM_ALL ${metal_sources} ${metal_generated}/source.c)
target_include_directories(gloam_metal PRIVATE include src)

if(GLOAM_METAL)
  enable_language(OBJC)
  target_sources(gloam_metal PRIVATE src/backend/metal/gpu.m)
  target_compile_options(gloam_metal PRIVATE $<$<COMPILE_LANGUAGE:OBJC>:-fobjc-arc>)
  target_sources(gloam_core PRIVATE $<TARGET_OBJECTS:gloam_metal>)
  target_compile_definitions(gloam_core PUBLIC GLOAM_METAL)
  target_link_libraries(gloam_core PUBLIC "-framework Foundation" "-framework Metal")
endif()
