# The tools that build the packages and check the files of this folder, and the tests' S3 server.
name: gradmesh-deploy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rattler-build=0
  - kubernetes-helm=3
  - docker-compose
  - shellcheck=0
  - kubernetes-server=1
  - etcd=3
  - minio-server=2025
