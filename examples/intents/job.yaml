# Classifies banking questions into 77 intents with a BiLSTM. Run `get_data.py banking77` first.
name: intents
data:
  train: ${GRADMESH_DATA:-../data}/banking77/train.csv
  eval: ${GRADMESH_DATA:-../data}/banking77/test.csv
  features:
    # Words that occur only once share, and so train, the embedding for unknown words.
    text: {text: {min_count: 2, max_length: 48}}
    category: {label: {}}
model:
  layers:
    - {name: words, inputs: [text], embedding: {output_dim: 64, mask_zero: true}}
    - {dropout: {rate: 0.3}}
    - {name: reader, bidirectional: {lstm: {units: 64, return_sequences: true}}}
    - {global_average_pooling1d: {}}
    - {name: hidden, dense: {units: 128, activation: relu}}
    - {dropout: {rate: 0.3}}
    - {name: intent, dense: {units: 77, activation: softmax}}
losses:
  - {output: intent, label: category, loss: sparse_categorical_crossentropy, metrics: [accuracy]}
optimizer:
  adam: {learning_rate: 0.01}
  global_clipnorm: 1.0
  schedule: {cosine_decay: {warmup_steps: 42, decay_steps: 900}}
train: {batch_size: 64, epochs: 6}
resources: {ranks: 2}
