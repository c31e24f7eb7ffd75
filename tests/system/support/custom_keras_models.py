"""Keras models with custom layers and losses, which `from_keras` has to trace."""

from keras_originals import keras, layers, regularizers

ops = keras.ops


class TokensAndPositions(layers.Layer):
    def __init__(self, words, width, **options):
        super().__init__(**options)
        self.words = layers.Embedding(words, width, embeddings_regularizer=regularizers.L2(0.01))
        self.positions = layers.Embedding(40, width)

    def call(self, ids):
        return self.words(ids) + self.positions(ops.arange(start=0, stop=ops.shape(ids)[-1]))

    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


class TransformerBlock(layers.Layer):
    """Builds its causal mask from tensors of sizes, as code that came from TensorFlow does."""

    def __init__(self, width, **options):
        super().__init__(**options)
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, width // 2)
        self.mlp = keras.Sequential(
            [layers.Dense(2 * width, "gelu", name="up"), layers.Dense(width, name="down")]
        )
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]

    def call(self, x):
        rows, length = ops.shape(x)[:2]
        steps = ops.arange(length)
        causal = ops.reshape(steps[:, None] >= steps, [1, length, length])
        repeats = ops.concatenate([ops.expand_dims(rows, -1), ops.convert_to_tensor([1, 1])])
        x = self.norms[0](x + self.attention(x, x, attention_mask=ops.tile(causal, repeats)))
        return self.norms[1](x + self.mlp(x))


def tagger(words, classes):
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = TransformerBlock(8, name="block")(TokensAndPositions(words, 8, name="embed")(ids))
    x = layers.BatchNormalization(momentum=0.5, name="norm")(x)
    backward = layers.GRU(3, "relu", return_sequences=True, go_backwards=True, reset_after=False)
    forward = layers.LSTM(3, return_sequences=True)
    x = layers.Bidirectional(forward, backward_layer=backward, name="both")(x)
    x = layers.TimeDistributed(layers.Dense(classes, "softmax"), name="tags")(x)
    return keras.Model(ids, x)


class Centre(layers.Layer):
    """Subtracts an offset that grows in each training step."""

    def build(self, shape):
        self.offset = self.add_weight(shape=shape[-1:], initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.offset.assign_add(ops.full(self.offset.shape, 0.125))
        return x - self.offset


class Shop(keras.Model):
    """Predicts a price and a class from an image and an id. The layer `spare` reaches no loss."""

    def __init__(self):
        super().__init__()
        self.stem = keras.Sequential(
            [
                layers.Conv2D(3, 2, trainable=False),
                layers.BatchNormalization(momentum=0.5),
                layers.BatchNormalization(trainable=False),
                layers.Flatten(),
            ]
        )
        self.shops = layers.Embedding(7, 3)
        self.centre = Centre()
        self.hidden = layers.Dense(
            6,
            "tanh",
            kernel_regularizer=lambda kernel: 0.01 * ops.sum(ops.power(kernel, 4)),
            activity_regularizer=regularizers.L1L2(0.02, 0.03),
        )
        self.heads = {"price": layers.Dense(1), "kind": layers.Dense(3), "spare": layers.Dense(2)}

    def call(self, inputs, training=False):
        x = ops.concatenate([self.stem(inputs["image"]), self.shops(inputs["shop"])], axis=-1)
        x = self.hidden(self.centre(x))
        return {name: head(x) for name, head in self.heads.items()}


class Pinball(keras.losses.Loss):
    def call(self, y_true, y_pred):
        error = y_true - y_pred
        return ops.mean(ops.maximum(0.8 * error, -0.2 * error), axis=-1)


def focal(y_true, y_pred):
    plain = keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)
    return ops.square(1 - ops.exp(-plain)) * plain


class Autoencoder(keras.Model):
    """A variational autoencoder of images with no compiled loss, which draws only in training."""

    def __init__(self, pixels):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)
        self.encoder = keras.Sequential(
            [
                layers.RandomRotation(0.1, seed=3),
                layers.Flatten(),
                layers.Dense(8),
                layers.BatchNormalization(),
                layers.Dropout(0.2, seed=2),
            ]
        )
        self.moments = layers.Dense(4)
        self.decoder = layers.Dense(pixels)

    def call(self, x, training=False):
        mean, log_variance = ops.split(self.moments(self.encoder(x)), 2, axis=-1)
        z = mean
        if training:
            noise = keras.random.normal(ops.shape(z), seed=self.seeds)
            z = mean + ops.exp(0.5 * log_variance) * noise
        self.add_loss(-0.5 * ops.mean(1 + log_variance - ops.square(mean) - ops.exp(log_variance)))
        restored = ops.reshape(self.decoder(z), ops.shape(x))
        self.add_loss(keras.losses.MeanSquaredError()(x, restored))
        return restored


class Contrasted(keras.Model):
    """Adds a term that compares the rows of the batch to its compiled loss."""

    def __init__(self):
        super().__init__()
        self.cell = layers.RNN(layers.StackedRNNCells([layers.GRUCell(3)]))
        self.out = layers.Dense(2)

    def call(self, inputs):
        sequence, offset = inputs
        return self.out(self.cell(sequence)) + offset

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        similarity = ops.matmul(y_pred, ops.transpose(y_pred))
        return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(ops.tanh(similarity))
