# The conda package, which `./dev package` builds. Keep the versions the same as in environment.yml
# and environment-cuda.yml.
context:
  device: ${{ env.get("GRADMESH_DEVICE", default="cpu") }}
  commit: ${{ env.get("GRADMESH_COMMIT", default="unknown") }}

package:
  name: gradmesh
  version: 0.2.0

source:
  path: ../..

build:
  string: ${{ device }}_${{ commit | replace("-", "_") }}
  script:
    env:
      CMAKE_BUILD_PARALLEL_LEVEL: ${{ env.get("GRADMESH_JOBS", default="2") }}
    content:
      - >-
        cmake --preset release $CMAKE_ARGS -DCMAKE_INSTALL_PREFIX=$PREFIX
        -DCMAKE_PREFIX_PATH=$PREFIX -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG"
        -DGRADMESH_COMMIT=${{ commit }} -DGRADMESH_MPIRUN:STRING=mpirun
        -DGRADMESH_CUDA=${{ "ON" if device == "cuda" else "OFF" }}
        -DCUDA_TOOLKIT_ROOT_DIR=$PREFIX/targets/x86_64-linux
      - cmake --build build
      - cmake --install build --strip

requirements:
  build:
    - gxx_linux-64 ${{ "14.*" if device == "cuda" else "15.*" }}
    - sysroot_linux-64 2.34.*
    - cmake 4.*
    - ninja 1.*
    - pkg-config
    - if: device == "cuda"
      then: [cuda-nvcc_linux-64, cuda-version 13.0.*]
  host:
    - libtorch 2.10.* ${{ "cuda130" if device == "cuda" else "cpu" }}_mkl*
    - libgrpc 1.78.*
    - libprotobuf 6.33.*
    - libabseil 20260107.*
    - openmpi 5.0.*
    - prometheus-cpp 1.3.*
    - cpp-httplib 0.43.*
    - libarrow 24.*
    - libparquet 24.*
    - libzip 1.*
    - icu 78.*
    - xxhash 0.8.*
    - libjpeg-turbo 3.*
    - libpng 1.6.*
    - libwebp-base 1.*
    - libexif 0.6.*
    - libsndfile 1.2.*
    - soxr 0.1.*
    - libsqlite 3.*
    - libhwy 1.4.*
    - onednn 3.* omp*
    - re2 2025.11.*
    - cli11 2.*
    - yaml-cpp 0.8.*
    - nlohmann_json 3.12.*
    - openssl 3.*
    - zlib 1.*
    - if: device == "cuda"
      then:
        - cuda-version 13.0.*
        - cuda-nvcc
        - cuda-cudart-dev
        - cuda-nvrtc-dev
        - libcublas-dev
        - libcusolver-dev
        - libcusparse-dev
        - nccl 2.29.*
  # These constraints are not implied by the run exports of the libraries above.
  run:
    - libtorch 2.10.* ${{ "cuda130" if device == "cuda" else "cpu" }}_mkl*
    - onednn 3.* omp*

tests:
  - script:
      - gradmesh --version
      - gradmesh demo

about:
  summary: A distributed training service whose jobs give the same numbers on any mesh
  license: Apache-2.0
  license_file: LICENSE
