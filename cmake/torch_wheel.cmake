# Defines LibTorch's targets from PyPI's torch in GRADMESH_SITE_PACKAGES. The wheel's own CMake
# package would link CUDA into every program, and put all of the wheel's headers first.

set(torch_root ${GRADMESH_SITE_PACKAGES}/torch)
file(STRINGS ${torch_root}/version.py Torch_VERSION REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" Torch_VERSION "${Torch_VERSION}")

# The wheel also has headers of Protocol Buffers 3.13 and of oneDNN, which would hide ours.
set(torch_headers ${PROJECT_BINARY_DIR}/torch_include)
file(MAKE_DIRECTORY ${torch_headers})
foreach(folder ATen c10 caffe2 fmt torch)
  file(CREATE_LINK ${torch_root}/include/${folder} ${torch_headers}/${folder} SYMBOLIC)
endforeach()

set(torch_lib ${torch_root}/lib)
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE ${torch_headers} ${torch_headers}/torch/csrc/api/include)
target_link_libraries(torch INTERFACE ${torch_lib}/libtorch_cpu.so ${torch_lib}/libc10.so)

# The CUDA kernels register themselves when their library is loaded, and nothing refers to them.
add_library(torch_cuda_library INTERFACE IMPORTED)
target_link_libraries(torch_cuda_library INTERFACE
  -Wl,--push-state,--no-as-needed,${torch_lib}/libtorch_cuda.so,--pop-state
  ${torch_lib}/libc10_cuda.so torch CUDA::cudart)

# The conda environment has its own LibTorch and OpenMP, under the same names. An option of the
# directory comes before those of any library, such as MPI's run path into that environment.
add_link_options(LINKER:-rpath,${torch_lib})
set_property(TARGET OpenMP::OpenMP_CXX PROPERTY INTERFACE_LINK_LIBRARIES ${torch_lib}/libgomp.so.1)
