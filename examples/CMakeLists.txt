# Builds the examples against an installed gloam.
cmake_minimum_required(VERSION 3.22)
project(answer LANGUAGES C)

find_package(gloam 0.1 REQUIRED)
foreach(example answer batch)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE gloam::gloam)
endforeach()
