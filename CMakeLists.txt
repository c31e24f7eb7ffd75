cmake_minimum_required(VERSION 3.25.2)
project(gradmesh VERSION 0.1.0 LANGUAGES C CXX)

option(BUILD_TESTING "Build the tests" ON)
option(GRADMESH_CUDA "Build for NVIDIA GPUs too; needs a CUDA build of LibTorch" OFF)
option(GRADMESH_FUZZ "Build the fuzzer, and everything with sanitizers; needs Clang" OFF)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib)
set(CMAKE_INSTALL_LIBDIR lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

include(cmake/targets.cmake)
include(cmake/dependencies.cmake)
if(GRADMESH_FUZZ)
  include(cmake/fuzz.cmake)
endif()

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_subdirectory(client/cli)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
