cmake_minimum_required(VERSION 3.22)
project(gloam VERSION 0.2.0 LANGUAGES C)

option(GLOAM_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GLOAM_TESTS "Build the tests" OFF)
option(GLOAM_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2") # asserts stay on
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Without contraction, a result's bits do not depend on how the compiler inlined its code.
set(c_flags -Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes -ffp-contract=off)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
add_compile_definitions(GLOAM_VERSION="${PROJECT_VERSION}")
if(GLOAM_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()
if(GLOAM_SANITIZE)
  include(cmake/sanitize.cmake)
endif()

find_package(PkgConfig REQUIRED)
if(WIN32)
  include(cmake/windows.cmake)
else()
  set(system posix)
  add_compile_definitions(_GNU_SOURCE)
  find_package(Threads REQUIRED)
  pkg_check_modules(SYSTEM REQUIRED IMPORTED_TARGET libcrypto libedit)
  set(system_libraries PkgConfig::SYSTEM Threads::Threads ${CMAKE_DL_LIBS} m)
endif()
pkg_check_modules(LIBS REQUIRED IMPORTED_TARGET jansson libpcre2-8 libutf8proc libcurl
  libsodium libxxhash libpng libjpeg libwebp libwebpdemux)

# The library: every folder of src/ below the command line.
set(folders base quant format vision text ops backend model cache executor engine runtime check api convert hub)
list(TRANSFORM folders REPLACE ".+" "src/\\0/*.c")
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS ${folders})
list(FILTER library_sources EXCLUDE REGEX "/src/backend/(metal|vulkan)/")
list(FILTER library_sources EXCLUDE REGEX "/src/base/os/(posix|windows)/")
file(GLOB system_sources CONFIGURE_DEPENDS src/base/os/${system}/*.c)
add_library(gloam_core STATIC ${library_sources} ${system_sources})
target_include_directories(gloam_core PUBLIC include src)
target_link_libraries(gloam_core PUBLIC PkgConfig::LIBS ${system_libraries})
include(cmake/cuda.cmake)
include(cmake/metal.cmake)
include(cmake/vulkan.cmake)

# Only these files hold newer instructions, and they are called only where they exist.
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
set(dotprod_flags -march=armv8.2-a+dotprod)
set(i8mm_flags -march=armv8.2-a+dotprod+i8mm)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(instruction_sets avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(instruction_sets dotprod i8mm)
endif()
foreach(isa ${instruction_sets})
  set_property(SOURCE src/backend/cpu/kernels/${isa}.c src/quant/search/${isa}.c
    APPEND PROPERTY COMPILE_OPTIONS ${${isa}_flags})
endforeach()
set(GLOAM_UNOPTIMISED "" CACHE STRING "Sets of CPU kernels that need only compile, such as avx512")
foreach(isa ${GLOAM_UNOPTIMISED})
  set_property(SOURCE src/backend/cpu/kernels/${isa}.c APPEND PROPERTY COMPILE_OPTIONS -O0)
endforeach()

# The loops that unpack and pack weights are worth vectorising whatever their length.
set_property(SOURCE src/quant/decode.c src/quant/search.c src/convert/encoder.c
  APPEND PROPERTY COMPILE_OPTIONS $<$<NOT:$<BOOL:${GLOAM_SANITIZE}>>:-O3>)

# The server, which the library does without.
pkg_check_modules(SERVER REQUIRED IMPORTED_TARGET libmicrohttpd libsodium)
file(GLOB server_sources CONFIGURE_DEPENDS src/server/*.c)
file(GLOB page_files CONFIGURE_DEPENDS src/server/page/*)
enable_language(ASM)
set_property(SOURCE src/server/page.S PROPERTY OBJECT_DEPENDS ${page_files})
add_library(gloam_server STATIC ${server_sources} src/server/page.S)
target_link_libraries(gloam_server PUBLIC gloam_core PkgConfig::SERVER)

# The program, with the demo model inside it.
set(demo_model ${PROJECT_SOURCE_DIR}/models/tiny-flash-q4_k_m.gguf)
set_source_files_properties(src/cli/models/demo.S PROPERTIES
  COMPILE_DEFINITIONS DEMO_PATH="${demo_model}" OBJECT_DEPENDS ${demo_model})
file(GLOB_RECURSE program_sources CONFIGURE_DEPENDS src/cli/*.c)
list(FILTER program_sources EXCLUDE REGEX /src/cli/mpi/)
add_library(gloam_program OBJECT ${program_sources} src/cli/models/demo.S)
target_link_libraries(gloam_program PUBLIC gloam_server gloam_core)
add_executable(gloam)
target_link_libraries(gloam PRIVATE gloam_program)

if(WIN32)
  include(cmake/zip.cmake)
else()
  include(cmake/mpi.cmake)
  include(cmake/install.cmake)
  foreach(example answer batch)
    add_executable(example_${example} examples/${example}.c)
    target_link_libraries(example_${example} PRIVATE gloam_shared)
  endforeach()
endif()

if(GLOAM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
