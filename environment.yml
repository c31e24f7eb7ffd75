# Everything that building, testing and linting need. `./dev` installs it into the user's cache.
name: gradmesh
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - cxx-compiler=2.0
  - gxx=15
  - cmake=4
  - ninja=1
  - ccache=4
  - mold=2
  - pkg-config
  # Libraries
  - libtorch=2.10=cpu_mkl*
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
  # The Python client and its extras
  - python=3.12
  - grpcio=1.78
  - protobuf=6.33
  - numpy=2
  - safetensors=0.8
  - pyyaml=6
  - tqdm=4
  - pytorch=2.10
  - transformers=5.17
  - keras=3.15
  - pandas=3
  - pyarrow=24
  # Tests, examples and benchmarks
  - gtest=1.17
  - gmock=1.17
  - scikit-learn=1.9
  - ipykernel=7
  - grpcurl=1
  - prometheus=2
  - tensorboard=2
  - pip
  - setuptools
  - pytest=9
  - pytest-xdist=3
  # Linters. clang-tidy needs the compiler headers that come with clang, which also builds the fuzzers.
  - clang-22=22.1
  - clang-tools=22.1
  - ruff=0.16
  - mypy=1.20
  - types-protobuf
  - types-pyyaml
