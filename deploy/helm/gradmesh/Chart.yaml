apiVersion: v2
name: gradmesh
description: A gradmesh cluster, with one coordinator and its workers
version: 0.2.0
appVersion: 0.2.0
