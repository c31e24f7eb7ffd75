# What a build for GPUs needs to link conda-forge's LibTorch, not PyPI's; see docs/install.md.
name: gradmesh-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build. conda-forge's nvcc 13.0 takes GCC up to 14.
  - gxx=14
  - cmake=4
  - ninja=1
  - ccache=4
  - mold=2
  - pkg-config
  # CUDA
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cuobjdump
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  - nccl=2.29
  # Libraries
  - libtorch=2.10=cuda130_mkl*
  - libgrpc=1.78
  - libprotobuf=6.33
  - libabseil=20260107
  - openmpi=5.0
  - prometheus-cpp=1.3
  - cpp-httplib=0.43
  - libarrow=24
  - libparquet=24
  - libzip=1
  - icu=78
  - xxhash=0.8
  - libsqlite=3
  - libhwy=1.4
  - onednn=3=omp*
  - re2=2025.11
  - cli11=2
  - yaml-cpp=0.8
  - nlohmann_json=3.12
  - openssl=3
  - zlib=1
  - gtest=1.17
  - gmock=1.17
