# The systems that `./dev bench` compares with. They have their own environment, so that they can be
# newer than the project's dependencies.
name: gradmesh-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14=cpu_mkl*
  - transformers=5
  - safetensors
  - gxx=15  # torch.compile needs a compiler.
  - setuptools
  - pip
  - pip:
      - fbgemm-gpu-cpu==1.9.*
      - keras==3.*
      - tensorflow-cpu==2.22.*
