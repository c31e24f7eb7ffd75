cmake_minimum_required(VERSION 3.25.2)
project(gradmesh VERSION 0.2.0 LANGUAGES C CXX)

option(BUILD_TESTING "Build the tests" ON)
option(GRADMESH_CUDA "Build for NVIDIA GPUs too; needs a CUDA build of LibTorch" OFF)
set(GRADMESH_SITE_PACKAGES "" CACHE PATH "With GRADMESH_CUDA: take LibTorch, CUDA and NCCL from the wheels there")
set(GRADMESH_SANITIZERS "" CACHE STRING "address,undefined or thread; needs Clang")
set(GRADMESH_COMMIT "" CACHE STRING "For --version, where the sources are no git checkout")

# Most of a compiler's time goes to the headers of the dependencies, which a batch reads only once.
# So even the private names of a target's files must differ.
option(CMAKE_UNITY_BUILD "Compile each target's files in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)  # Lets checkouts share a compiler cache.

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin CACHE PATH "The folder of the programs")
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib)
set(CMAKE_INSTALL_LIBDIR lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

include(cmake/targets.cmake)
include(cmake/dependencies.cmake)
if(GRADMESH_SANITIZERS)
  include(cmake/sanitizers.cmake)
endif()

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_subdirectory(client/cli)
install(DIRECTORY deploy/grafana deploy/helm deploy/prometheus deploy/slurm deploy/systemd
  DESTINATION share/gradmesh)
install(DIRECTORY docs/ DESTINATION share/doc/gradmesh)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
