# The settings for Windows. The compiler is Clang, over mingw-w64's headers or Microsoft's.
set(system windows)
set(additions ${PROJECT_SOURCE_DIR}/src/base/os/windows/include)
include_directories(${additions})
add_compile_options("$<$<COMPILE_LANGUAGE:C>:SHELL:-include ${additions}/extensions.h>")
# Clang objects to a nested initialiser that leaves its last fields zero, where GCC does not.
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wno-missing-field-initializers>)
add_compile_definitions(WIN32_LEAN_AND_MEAN NOMINMAX NOGDI _USE_MATH_DEFINES
  _CRT_SECURE_NO_WARNINGS _CRT_NONSTDC_NO_WARNINGS)
set(system_libraries ws2_32 bcrypt advapi32 crypt32 dxguid)

if(MINGW)
  # tools/windows/libraries.sh made static libraries.
  include_directories(SYSTEM ${CMAKE_PREFIX_PATH}/include)
  set(ENV{PKG_CONFIG_LIBDIR} ${CMAKE_PREFIX_PATH}/lib/pkgconfig)
  set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
  list(PREPEND CMAKE_FIND_ROOT_PATH ${CMAKE_PREFIX_PATH})
  add_compile_definitions(CURL_STATICLIB PCRE2_STATIC SODIUM_STATIC UTF8PROC_STATIC)
  list(APPEND system_libraries ${CMAKE_PREFIX_PATH}/lib/libmath.a)
  add_link_options(-static LINKER:--stack,8388608)
else()
  add_link_options(--rtlib=compiler-rt LINKER:/stack:8388608)
endif()
