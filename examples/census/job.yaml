# Predicts from a census form whether an income is above $50,000. Run `get_data.py a9a` first.
name: census
data:
  train: ${GRADMESH_DATA:-../data}/a9a/train.libsvm
  eval: ${GRADMESH_DATA:-../data}/a9a/test.libsvm
  features:
    features: {sparse: {size: 123}}
    label: {number: {}}
model:
  layers:
    - {name: hidden, inputs: [features], dense: {units: 32, activation: relu}}
    - {name: high_income, dense: {units: 1, activation: sigmoid}}
losses:
  - {output: high_income, label: label, loss: binary_crossentropy, metrics: [accuracy]}
optimizer:
  adam: {learning_rate: 0.001}
train: {batch_size: 128, epochs: 4}
layout:
  # The first layer's weight is sharded by rows, so each rank holds half of it.
  mesh: {model: 2}
  map:
    - {match: hidden/kernel, dims: [model, unsharded]}
