# Protobuf comes before Torch, whose package would otherwise find it in another way.
find_package(Protobuf CONFIG REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)
find_package(Arrow CONFIG REQUIRED)
find_package(Parquet CONFIG REQUIRED)
find_package(AWSSDK CONFIG REQUIRED COMPONENTS s3)
find_package(ICU REQUIRED COMPONENTS uc)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(codecs REQUIRED IMPORTED_TARGET
  libjpeg libpng libwebp libwebpdemux libexif sndfile soxr)
find_package(CLI11 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(httplib CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(SQLite3 REQUIRED)
# oneDNN's own CMake package would ask for OpenCL too.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
find_library(DNNL_LIBRARY libdnnl.so.3 REQUIRED)
if(GRADMESH_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
else()
  find_package(Torch CONFIG REQUIRED)
  # The loader searches libraries in link order, and half of all the symbols that it looks up for a
  # rank are LibTorch's own. As a link option, the library comes before the others.
  target_link_options(torch INTERFACE
    -Wl,--push-state,--no-as-needed,$<TARGET_FILE:torch_cpu>,--pop-state)
  # Without this, the run path of a program in the build folder would begin with CMake's padding,
  # which makes the loader search the working directory first for each of a hundred libraries.
  list(APPEND CMAKE_BUILD_RPATH $<TARGET_FILE_DIR:protobuf::libprotobuf>)
endif()

if(NOT TARGET SQLite3::SQLite3)  # Before CMake 4.3, the target has another name.
  add_library(SQLite3::SQLite3 ALIAS SQLite::SQLite3)
endif()
