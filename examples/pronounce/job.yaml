# Turns the spelling of an English word into phones. Run `get_data.py cmudict` and make_data.py first.
name: pronounce
data:
  train: ../data/pronounce/train.csv
  eval: ../data/pronounce/held_out.csv
  features:
    # The letters are reversed, so that the encoder reads last what the decoder needs first.
    letters: {text: {split: characters, reverse: true}, column: word}
    phones: {text: {split: whitespace, end: true, vocabulary_of: letters}}
    previous_phones: {shifted: {of: phones}}
model:
  layers:
    # One embedding table holds 29 letters and signs, 39 phones, and 4 reserved ids.
    - {name: symbols, inputs: [letters], embedding: {input_dim: 72, output_dim: 32, mask_zero: true}}
    - {name: encoder_1, lstm: {units: 96, return_sequences: true, return_state: true}}
    - {name: encoder_2, lstm: {units: 96, return_state: true}}
    - {name: spoken, inputs: [previous_phones], reuse: symbols}
    - name: decoder_1
      lstm: {units: 96, return_sequences: true}
      initial_state: [encoder_1.h, encoder_1.c]
    - name: decoder_2
      lstm: {units: 96, return_sequences: true}
      initial_state: [encoder_2.h, encoder_2.c]
    - {name: sound, dense: {units: 72, activation: softmax}}
losses:
  - {output: sound, label: phones, loss: sparse_categorical_crossentropy, metrics: [accuracy]}
optimizer:
  adam: {learning_rate: 0.015}
  global_clipnorm: 1.0
  schedule: {cosine_decay: {warmup_steps: 30, decay_steps: 970}}
train: {batch_size: 128, steps: 1000}
resources: {ranks: 2}
