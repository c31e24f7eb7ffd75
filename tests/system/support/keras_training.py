"""Fits a Keras model in Keras, and compares that with a job that was imported from it before."""

import pytest

import gradmesh
from comparisons import assert_close
from keras_originals import keras
from outputs import Output

MESHES = ["data=1", "data=2,model=2"]


@pytest.fixture
def untraced(monkeypatch):
    """Fails a test whose model is traced, since that would hide a fault in the import of layers."""

    def fail(model, *_):
        pytest.fail(f'the model "{model.name}" was not imported as layers')

    monkeypatch.setattr("gradmesh.keras_export.job.export_job", fail)


def weights_of(model):
    return {f"{i}:{v.path}": v.numpy().copy() for i, v in enumerate(model.weights)}


def run_on(sandbox, job, mesh):
    return gradmesh.run(job, out=sandbox.new_path("out"), progress=False, mesh=mesh)


def assert_job_trains_as_keras(sandbox, job, model, arrays, batch_size, meshes=MESHES):
    """`arrays` holds the inputs, the labels and any sample weights, to train and evaluate on.

    Returns the output of the run on the last mesh.
    """
    initial = model.get_weights()
    rows = len(keras.tree.flatten(arrays)[0])
    steps = []
    for start in range(0, rows, batch_size):
        batch = keras.tree.map_structure(lambda a, i=start: a[i : i + batch_size], arrays)
        model.reset_metrics()
        steps.append(model.train_on_batch(*batch, return_dict=True)["loss"])
    model.reset_metrics()
    evaluation = model.test_on_batch(*arrays, return_dict=True)
    # Keras also reports each output's part of the loss.
    reported = {name: v for name, v in evaluation.items() if not name.endswith("_loss")}
    fitted = weights_of(model)

    for mesh in meshes:
        model.set_weights(initial)
        result = run_on(sandbox, job, mesh)
        gradmesh.load_keras_weights(model, result)

        output = Output(result.directory)
        assert_close(weights_of(model), fitted, what="weights")
        assert_close(output.losses, steps, what="losses")
        assert_close(output.evaluation, reported, what="evaluation")
    return output
