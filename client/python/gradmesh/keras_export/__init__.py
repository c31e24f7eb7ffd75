"""Makes a job of a Keras model by tracing it with `torch_export`, on Keras's PyTorch back end.

`keras_models` takes this route for the models that `keras_import` cannot write as a list of layers:
those with custom layers, losses or a subclassed `call`. The modules:

    job: Drives the export, and writes the job's sections.
    training: Converts the optimizer, and refuses a custom `train_step` and the like.
    data: Takes PyDatasets and sparse matrices.
    examples, inputs, labels: Find a batch to trace with, and build the model on it.
    outputs, objective, metrics: Name the outputs, and convert their losses and metrics.
    module: Wraps the model and its losses as the `nn.Module` that is exported.
    layers, recurrent, images, draws, sizes: Replace parts of Keras during the export.
    patching: Makes and undoes those replacements.
    names, loading: Name the variables, and load them back.
    internals: Reads the private attributes of Keras that only this package needs.

`training`, `names` and `loading` work on any back end, and do not import PyTorch.
"""
