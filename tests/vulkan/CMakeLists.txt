# This test reaches into the back end, so it needs Vulkan's headers. tools/check_vulkan.sh runs it.
add_executable(test_vulkan test_vulkan.c)
target_include_directories(test_vulkan SYSTEM PRIVATE ${vulkan_generated}/include)
target_link_libraries(test_vulkan PRIVATE test_support)
