# Predicts the rating that a user gives a film. Run `get_data.py movietweetings` first.
name: films
data:
  train: ${GRADMESH_DATA:-../data}/movietweetings/ratings.dat
  eval_fraction: 0.1
  format: csv
  delimiter: "::"
  columns: [user, film, rating, time]
  features:
    # Users and films that occur only once share one embedding, which also serves unseen ones.
    user: {category: {min_count: 2}}
    film: {category: {min_count: 2}}
    rating: {number: {}}
model:
  layers:
    - {name: users, inputs: [user], embedding: {output_dim: 16}}
    - {name: films, inputs: [film], embedding: {output_dim: 16}}
    - {name: pair, inputs: [users, films], concatenate: {}}
    - {name: hidden, dense: {units: 64, activation: relu}}
    # The bias starts near the mean rating.
    - {name: score, dense: {units: 1, bias_initializer: {constant: {value: 7}}}}
losses:
  - {output: score, label: rating, loss: mse, metrics: [rmse, mae]}
optimizer:
  adagrad: {learning_rate: 0.1}
train: {batch_size: 256, epochs: 4}
layout:
  # Both embedding tables are sharded by rows, so each rank holds half of each.
  mesh: {model: 2}
  map:
    - {match: ".*/embeddings", dims: [model, unsharded]}
