apiVersion: v2
name: gradmesh
description: A gradmesh cluster, with one coordinator and its workers
version: 0.1.0
appVersion: 0.1.0
