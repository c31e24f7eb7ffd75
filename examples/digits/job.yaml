# Classifies handwritten digits with a small MLP. Run make_data.py first.
name: digits
data:
  train: ../data/digits/train.jsonl
  eval: ../data/digits/held_out.jsonl
  features:
    pixels: {number: {}}
    digit: {label: {}}
model:
  layers:
    - {name: hidden, inputs: [pixels], dense: {units: 256, activation: relu}}
    - {name: dropout, dropout: {rate: 0.2}}
    - {name: guess, dense: {units: 10, activation: softmax}}
losses:
  - {output: guess, label: digit, loss: sparse_categorical_crossentropy, metrics: [accuracy]}
optimizer:
  adam: {learning_rate: 0.005}
train: {batch_size: 64, epochs: 30}
resources: {ranks: 2}
