# The Vulkan back end. Building it takes glslang and Vulkan's headers, both new enough for
# cooperative matrices. Nothing is linked, since the loader is opened at run time.
set(GLOAM_VULKAN_TOOLS ${PROJECT_SOURCE_DIR}/build/vulkan-tools CACHE PATH
  "Where tools/setup_vulkan.sh puts glslang and Vulkan's headers if the system's are too old")
find_program(glslang NAMES glslang glslangValidator HINTS ${GLOAM_VULKAN_TOOLS}/bin
  ENV VULKAN_SDK PATH_SUFFIXES bin NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
find_path(vulkan_headers vulkan/vulkan_core.h HINTS ${GLOAM_VULKAN_TOOLS} ENV VULKAN_SDK
  PATH_SUFFIXES include NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
if(glslang AND vulkan_headers)
  file(STRINGS ${vulkan_headers}/vulkan/vulkan_core.h has_matrices
    REGEX "^#define VK_KHR_cooperative_matrix ")
  execute_process(COMMAND ${glslang} --version OUTPUT_VARIABLE glslang_version)
  if(has_matrices AND glslang_version MATCHES "Glslang Version: [0-9]+:([0-9]+)"
      AND CMAKE_MATCH_1 GREATER_EQUAL 13)
    set(has_vulkan_tools ON)
  endif()
endif()

set(GLOAM_VULKAN AUTO CACHE STRING "Build the Vulkan back end: ON, OFF, or AUTO if its tools exist")
if(NOT GLOAM_VULKAN OR (GLOAM_VULKAN STREQUAL AUTO AND (APPLE OR NOT has_vulkan_tools)))
  return()
elseif(NOT has_vulkan_tools)
  message(FATAL_ERROR "Vulkan needs glslang 13 and headers 1.3.255: run tools/setup_vulkan.sh")
endif()
set(has_vulkan ON)

set(shader_folder ${PROJECT_SOURCE_DIR}/src/backend/vulkan/shaders)
set(vulkan_generated ${PROJECT_BINARY_DIR}/vulkan)
file(GLOB vulkan_sources CONFIGURE_DEPENDS src/backend/vulkan/*.c)
file(GLOB shaders CONFIGURE_DEPENDS ${shader_folder}/*.comp)
file(GLOB_RECURSE shader_includes CONFIGURE_DEPENDS ${shader_folder}/*.glsl)

add_custom_command(OUTPUT ${vulkan_generated}/definitions.glsl
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUT=${vulkan_generated}/definitions.glsl
          -P ${CMAKE_CURRENT_LIST_DIR}/vulkan_definitions.cmake
  DEPENDS cmake/vulkan_definitions.cmake src/backend/shaders/arguments.h
          src/backend/vulkan/arguments.h src/ops/ops.h src/ops/states.h src/quant/blocks.h
          src/quant/tensor_type.h src/text/sampling.h cmake/shared_definitions.cmake
  VERBATIM)

# Compiles a shader into the array NAME_words, with any further arguments as glslang's flags. The
# drivers optimise it once its specialization constants are known.
macro(add_shader name source)
  add_custom_command(OUTPUT ${vulkan_generated}/${name}.h
    COMMAND ${glslang} --quiet --target-env vulkan1.3 -g0 -I${vulkan_generated} -I${shader_folder}
            "-P#extension GL_GOOGLE_include_directive : require" ${ARGN}
            --vn ${name}_words -o ${vulkan_generated}/${name}.h ${source}
    DEPENDS ${source} ${shader_includes} ${vulkan_generated}/definitions.glsl
    VERBATIM)
  list(APPEND vulkan_sources ${vulkan_generated}/${name}.h)
  string(APPEND module_includes "#include \"${name}.h\"\n")
  string(APPEND module_rows "    [KERNEL_${name}] = {${name}_words, sizeof ${name}_words},\n")
endmacro()

foreach(source ${shaders})
  get_filename_component(name ${source} NAME_WE)
  add_shader(${name} ${source})
  file(READ ${source} code)
  if(name MATCHES "^matvec")
    add_shader(${name}_integer ${source} -DINTEGER_DOT)
  elseif(code MATCHES "#include \"tile.glsl\"")
    add_shader(${name}_cooperative ${source} -DCOOPERATIVE)
  endif()
endforeach()
file(CONFIGURE OUTPUT ${vulkan_generated}/modules.c CONTENT "#include \"backend/vulkan/kernels.h\"
${module_includes}const spirv_module vulkan_modules[N_KERNELS] = {\n${module_rows}};\n")

# The headers are copied into a folder of their own, as theirs may hold other libraries' too.
foreach(folder vulkan vk_video)
  file(COPY ${vulkan_headers}/${folder} DESTINATION ${vulkan_generated}/include
    FILES_MATCHING PATTERN "*.h")
endforeach()
add_library(gloam_vulkan OBJECT ${vulkan_sources} ${vulkan_generated}/modules.c)
target_include_directories(gloam_vulkan PUBLIC include src)
target_include_directories(gloam_vulkan SYSTEM PUBLIC ${vulkan_generated}/include)
target_link_libraries(gloam_vulkan PRIVATE PkgConfig::LIBS)
file(GENERATE OUTPUT ${vulkan_generated}/include/vulkan/loader_name.h CONTENT
  "#define GLOAM_VULKAN_LIBRARY \"$<IF:$<BOOL:${WIN32}>,vulkan-1.dll,libvulkan.so.1>\"\n")
target_sources(gloam_core PRIVATE $<TARGET_OBJECTS:gloam_vulkan>)
set_property(SOURCE src/backend/open.c APPEND PROPERTY COMPILE_DEFINITIONS GLOAM_VULKAN)
