# Instruments everything with GRADMESH_SANITIZERS.

add_compile_options(-fsanitize=${GRADMESH_SANITIZERS} -fno-sanitize-recover=all -gline-tables-only)
add_link_options(-fsanitize=${GRADMESH_SANITIZERS})
add_compile_definitions(_GLIBCXX_ASSERTIONS PROTOBUF_INTERNAL_BOUNDS_CHECK_MODE_ABORT)

# The dependencies are built by GCC with no sanitizer, so their names and layouts must not change.
add_compile_options(-fclang-abi-compat=17)
add_compile_definitions(NDEBUG_SANITIZER)

if(GRADMESH_SANITIZERS MATCHES thread)
  add_compile_options(-include ${PROJECT_SOURCE_DIR}/tests/sanitizers/plain_headers.h)
  add_library(visible_order OBJECT tests/sanitizers/visible_order.cc)
  target_link_libraries(visible_order PRIVATE absl::synchronization)
  target_compile_options(visible_order PRIVATE -fno-inline)  # Each function finds its own name.
  link_libraries($<TARGET_OBJECTS:visible_order> absl::status absl::synchronization -rdynamic)
else()
  add_compile_options(-fsanitize=fuzzer-no-link)  # The fuzzer can then share this build.
endif()

# Generated code is not under test, and compiles much faster this way.
cmake_language(DEFER CALL
  target_compile_options gradmesh_messages PRIVATE -O0 -g0 -fno-sanitize=all)
