# The shared library, what `cmake --install` puts where, and the packages. No installed file names
# the prefix, so the tree works wherever it is unpacked.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# It takes from gloam_core only what the public functions reach.
file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.c)
add_library(gloam_shared SHARED ${api_sources})
target_link_libraries(gloam_shared PRIVATE gloam_core)
target_include_directories(gloam_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# The soname never changes: see the top of gloam.h.
set_target_properties(gloam_shared PROPERTIES OUTPUT_NAME gloam EXPORT_NAME gloam
                                              VERSION ${PROJECT_VERSION} SOVERSION 0)
if(APPLE)
  target_link_options(gloam_shared PRIVATE "LINKER:-exported_symbol,_gloam_*,-dead_strip_dylibs")
else()
  target_link_options(gloam_shared PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/packaging/exports.map,--as-needed")
endif()

# The program describes itself, from the table behind --help.
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_command(OUTPUT ${generated}/gloam.1 ${generated}/gloam ${generated}/_gloam
                          ${generated}/gloam.fish
  COMMAND gloam manual > gloam.1
  COMMAND gloam completion bash > gloam
  COMMAND gloam completion zsh > _gloam
  COMMAND gloam completion fish > gloam.fish
  DEPENDS gloam WORKING_DIRECTORY ${generated})
add_custom_target(installed_files DEPENDS ${generated}/gloam.1)
add_dependencies(installed_files gloam_shared)
if(NOT CMAKE_CROSSCOMPILING)
  set_target_properties(installed_files PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()

file(RELATIVE_PATH up_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" up_to_prefix ${up_to_prefix})
configure_file(packaging/gloam.pc.in ${generated}/gloam.pc @ONLY)
write_basic_package_version_file(${generated}/gloam-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)

set(lib ${CMAKE_INSTALL_LIBDIR})
set(share ${CMAKE_INSTALL_DATADIR})
install(TARGETS gloam)
install(TARGETS gloam_shared EXPORT gloam INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/gloam.h TYPE INCLUDE)
install(FILES ${generated}/gloam.pc DESTINATION ${lib}/pkgconfig)
install(EXPORT gloam NAMESPACE gloam:: FILE gloam-config.cmake DESTINATION ${lib}/cmake/gloam)
install(FILES ${generated}/gloam-config-version.cmake DESTINATION ${lib}/cmake/gloam)
install(FILES ${generated}/gloam.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ${generated}/gloam DESTINATION ${share}/bash-completion/completions)
install(FILES ${generated}/_gloam DESTINATION ${share}/zsh/site-functions)
install(FILES ${generated}/gloam.fish DESTINATION ${share}/fish/vendor_completions.d)
install(FILES README.md CONTRIBUTING.md LICENSE TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)
if(NOT APPLE)
  install(FILES packaging/gloam.service DESTINATION lib/systemd/system)
endif()

# What the wheel holds. The library has one name on every system.
set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY python/gloam DESTINATION . ${in_wheel} PATTERN __pycache__ EXCLUDE)
install(PROGRAMS $<TARGET_FILE:gloam_shared> DESTINATION gloam RENAME libgloam.so ${in_wheel})

set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "inference engine for the GLM mixture-of-experts models")
set(CPACK_PACKAGE_DESCRIPTION "Runs and serves GGUF models, and checks its kernels against a reference.
This package has the program, the C library and the manual.")
set(CPACK_PACKAGE_CONTACT "The gloam authors")
set(CPACK_PACKAGE_FILE_NAME gloam-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
string(TOLOWER ${CPACK_PACKAGE_FILE_NAME} CPACK_PACKAGE_FILE_NAME)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
include(CPack)
