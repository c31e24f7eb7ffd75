# What the build for GPUs and its wheel need beyond environment.yml. This is also the Python in which
# the wheel and the kit are tested, so it has only what the kit may expect of a GPU host.
name: gradmesh-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - wheel
  - patchelf=0
  - cuda-cuobjdump=13.0
  - pip:
      - torch==2.11.0
      # PyTorch pins the toolkit's version.
      - cuda-toolkit[nvcc,cccl,crt,nvvm]
      - numpy==2.*
      - pyarrow==24.*
      - pytest==9.*
      - safetensors==0.8.*
      - transformers==5.17.*
