# Instruments everything for libFuzzer, AddressSanitizer and UndefinedBehaviorSanitizer.

add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
                    -gline-tables-only)
add_link_options(-fsanitize=address,undefined)
add_compile_definitions(_GLIBCXX_ASSERTIONS PROTOBUF_INTERNAL_BOUNDS_CHECK_MODE_ABORT)

# The dependencies are built by GCC with no sanitizer, so their names and layouts must not change.
add_compile_options(-fclang-abi-compat=17)
add_compile_definitions(NDEBUG_SANITIZER)

# Generated code is not under test, and compiles much faster this way.
cmake_language(DEFER CALL
  target_compile_options gradmesh_messages PRIVATE -O0 -g0 -fno-sanitize=all)
