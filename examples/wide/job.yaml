# Predicts clicks from five million sparse features. Run make_data.py first.
# The first layer has 514 million weights. With Adam's optimizer state, that is 3.1 GB on each rank.
name: wide
data:
  train: ../data/wide/train.jsonl
  eval: ../data/wide/held_out.jsonl
  features:
    features: {sparse: {size: 5138741}}
    click: {number: {}}
    weight: {number: {}}
model:
  layers:
    - name: hidden
      inputs: [features]
      dense: {units: 100, activation: relu, kernel_regularizer: {l1: 1.0e-8}}
    - {name: dropout, dropout: {rate: 0.2}}
    - {name: chance, dense: {units: 1, activation: sigmoid}}
losses:
  - output: chance
    label: click
    loss: binary_crossentropy
    sample_weight: weight
    metrics: [accuracy, auc]
optimizer:
  adam: {learning_rate: 0.01}
train: {batch_size: 2048, epochs: 1}
layout:
  # The first layer's weight is sharded by rows, so each rank holds half of it.
  mesh: {model: 2}
  map:
    - {match: hidden/kernel, dims: [model, unsharded]}
