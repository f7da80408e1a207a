"""The Keras callback, on the backend that KERAS_BACKEND names. Expected values are NumPy's."""

import subprocess
import sys

import numpy as np
import pytest

import torch  # isort: skip
import keras

import tensortap as tt
from tensortap.integrations._keras_hook import KerasHook
from tensortap.integrations.keras import TensortapCallback

ON_TORCH = keras.backend.backend() == "torch"
TRAIN, EVAL, PREDICT, GLOBAL = tt.modes
RAW = {
    "save_config": tt.SaveConfig(save_interval=1),
    "reduction_config": tt.ReductionConfig(save_raw_tensor=True),
    "include_collections": ["layers", "weights", "biases", "buffers", "gradients"],
}
RATE, BATCH = 0.1, 4
X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(12, 2)).astype(np.float32)


def compiled(model, optimizer=None, eager=True):
    optimizer = optimizer or keras.optimizers.SGD(RATE)
    model.compile(optimizer, "mse", run_eagerly=eager and not ON_TORCH, jit_compile=False)
    return model


def linear(**options):
    keras.utils.set_random_seed(0)
    return compiled(
        keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")]), **options
    )


def fit(model, *callbacks, x=X, **options):
    return model.fit(x, Y, BATCH, verbose=0, shuffle=False, callbacks=list(callbacks), **options)


def by_numpy(kernel, bias):
    """Each step of one epoch of `linear`."""
    for x, y in zip(np.split(X, 3), np.split(Y, 3), strict=True):
        output = x @ kernel + bias
        slope = 2 * (output - y) / y.size
        yield {
            "fc.kernel": kernel,
            "fc.bias": bias,
            "fc_0/input_0": x,
            "fc_0/output_0": output,
            "Sequential_0/input_0": x,
            "Sequential_0/output_0": output,
            "loss": np.square(output - y).mean(),
            "gradient/fc.kernel": x.T @ slope,
            "gradient/fc.bias": slope.sum(0),
        }
        kernel, bias = kernel - RATE * x.T @ slope, bias - RATE * slope.sum(0)


def assert_recorded(run, expected, names=None):
    trial = tt.create_trial(run)
    assert trial.steps() == [0, 1, 2]
    for step, values in enumerate(expected):
        assert set(trial.tensor_names(step=step)) == set(names or values)
        for name in names or values:
            np.testing.assert_allclose(trial.tensor(name).value(step), values[name], 1e-5, 1e-6)


@pytest.mark.parametrize("scaled", [False, True])
def test_weights_layers_losses_and_gradients_are_those_of_numpy(run, scaled):
    optimizer = keras.optimizers.SGD(RATE)
    model = linear(
        optimizer=keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
    )
    expected = list(by_numpy(*model.get_weights()))
    fit(model, TensortapCallback(run, **RAW))
    assert_recorded(run, expected)  # With no close.


def test_training_is_unchanged_and_the_model_is_left_as_it_was(run, tmp_path):
    plain, model = linear(), linear()
    fit(plain)
    with TensortapCallback(run) as callback:
        fit(model, callback, keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"))
    saved = keras.models.load_model(tmp_path / "model.keras")
    for other in (model, saved):
        for ours, theirs in zip(other.get_weights(), plain.get_weights(), strict=True):
            np.testing.assert_array_equal(ours, theirs)
    assert not any("call" in vars(layer) for layer in (model, *model.layers))
    names = tt.create_trial(run).tensor_names()
    assert {"fc_0/output_0", "gradient/fc.kernel"} < set(names)
    assert ("gradient/fc_0/output_0" in names) == ON_TORCH


class Block(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras.layers.Dense(3, name="dense")
        self.inner = keras.Sequential([keras.layers.BatchNormalization(name="norm")], name="inner")

    def call(self, x):
        return self.inner(self.dense(self.dense(self.dense(x))))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.block = Block(name="block")
        self.concat = keras.layers.Concatenate(name="concat")
        self.head = keras.layers.Dense(2, name="head")

    def call(self, x):
        return self.head(self.concat([x, self.block(x)]))


def test_nested_reused_and_joining_layers_of_a_model_that_is_not_built_yet(run):
    fit(compiled(Net()), TensortapCallback(run, **RAW))
    trial = tt.create_trial(run)
    for step in range(3):
        values = {name: trial.tensor(name).value(step) for name in trial.tensor_names(step=step)}
        assert trial.tensor_names(step=step, regex=r"^dense_") == [
            f"dense_{call}/{kind}_0" for call in range(3) for kind in ("input", "output")
        ]
        x = batch = X[BATCH * step : BATCH * step + BATCH]
        for call in range(3):
            np.testing.assert_allclose(values[f"dense_{call}/input_0"], x, 1e-5, 1e-6)
            x = x @ values["dense.kernel"] + values["dense.bias"]
            np.testing.assert_allclose(values[f"dense_{call}/output_0"], x, 1e-5, 1e-6)
        joined = [values["concat_0/input_0.0"], values["concat_0/input_0.1"]]
        assert len(trial.tensor_names(step=step, regex="^concat_")) == 3
        np.testing.assert_array_equal(joined, [batch, values["norm_0/output_0"]])
        np.testing.assert_array_equal(values["concat_0/output_0"], np.hstack(joined))
        assert {"gradient/dense.kernel", "gradient/norm.gamma"} < set(values)
    assert trial.tensor_names(collection="buffers") == ["norm.moving_mean", "norm.moving_variance"]


def test_layers_of_one_name_go_by_their_paths_and_a_frozen_one_has_no_gradient(run):
    tokens = keras.Input((3,), dtype="int32")
    x = keras.layers.Embedding(5, 4, name="embed")(tokens)
    for name in ("first", "second"):
        x = keras.layers.MultiHeadAttention(1, 2, name=name)(x, x)
    model = keras.Model(tokens, keras.layers.LSTM(2, name="lstm")(x))
    model.get_layer("second").trainable = False
    fit(compiled(model), TensortapCallback(run, **RAW), x=np.arange(36).reshape(12, 3) % 3)
    trial = tt.create_trial(run)
    assert {"first.query_0/output_0", "second.query_0/output_0"} < set(trial.tensor_names())
    assert "second.query.kernel" in trial.tensor_names(collection="weights")
    assert trial.tensor_names(regex="gradient/.*query.kernel") == ["gradient/first.query.kernel"]
    table = trial.tensor("embed.embeddings").values()
    gradient = trial.tensor("gradient/embed.embeddings").value(0)
    assert gradient[:3].all()
    np.testing.assert_allclose(table[1], table[0] - RATE * gradient, atol=1e-7)


@pytest.mark.parametrize("ours_first", [False, True])
def test_saved_values_land_on_their_step_and_mode(run, ours_first):
    callback = TensortapCallback(run)

    class Saver(keras.callbacks.Callback):
        pass

    events = ["train_batch_begin", "train_batch_end", "test_batch_begin", "test_batch_end"]
    for event in [*events, "epoch_begin", "epoch_end"]:
        setattr(
            Saver,
            f"on_{event}",
            lambda _, number, logs=None, event=event: callback.save_tensor(event, [number]),
        )
    model = linear()
    callback.save_tensor("before", model.layers[0].kernel)
    first_kernel = model.get_weights()[0]
    order = [callback, Saver()][:: 1 if ours_first else -1]
    fit(model, *order, epochs=2, validation_data=(X[:8], Y[:8]))
    callback.save_tensor("after", keras.ops.ones(2))
    callback.close()

    trial = tt.create_trial(run)

    def landed(name):
        values = trial.tensor(name).values(GLOBAL).items()
        return [(trial.mode(at), trial.mode_step(at), value.flat[0]) for at, value in values]

    assert landed("before") == [(TRAIN, 0, first_kernel.flat[0])]
    for event in events:
        mode, batches = (TRAIN, 3) if "train" in event else (EVAL, 2)
        assert landed(event) == [(mode, step, step % batches) for step in range(2 * batches)]
    assert landed("epoch_begin") == [(TRAIN, 0, 0), (TRAIN, 3, 1)]
    assert landed("epoch_end") == [(EVAL, 1, 0), (EVAL, 3, 1)]
    assert landed("after") == [(TRAIN, 6, 1)]


def test_evaluate_predict_and_a_second_fit_go_on_counting(run):
    model, callback = linear(), TensortapCallback(run, **RAW)
    fit(model, callback)
    loss = model.evaluate(X, Y, 6, verbose=0, callbacks=[callback])
    predicted = model.predict(X, 12, verbose=0, callbacks=[callback])
    model(X)
    fit(model, callback)
    trial = tt.create_trial(run)
    assert [trial.steps(mode) for mode in (TRAIN, EVAL, PREDICT)] == [[*range(6)], [0, 1], [0]]
    assert np.mean([*trial.tensor("loss").values(EVAL).values()]) == pytest.approx(loss)
    np.testing.assert_array_equal(trial.tensor("fc_0/output_0").value(0, PREDICT), predicted)


def test_a_train_step_that_calls_the_model_twice_is_one_step(run):
    class Twice(keras.Sequential):
        def train_step(self, data):
            self(data[0] * 2)
            return super().train_step(data)

    model = compiled(Twice([keras.Input((3,)), keras.layers.Dense(2, name="fc")]))
    fit(model, TensortapCallback(run, **RAW))
    trial = tt.create_trial(run)
    assert trial.steps() == [0, 1, 2]
    np.testing.assert_array_equal(trial.tensor("fc_0/input_0").value(2), X[8:] * 2)
    np.testing.assert_array_equal(trial.tensor("fc_1/input_0").value(2), X[8:])


def test_the_watch_names_the_layer_that_made_a_nan(run):
    layers = [keras.layers.Dense(2), keras.layers.Lambda(keras.ops.log, name="log")]
    model = compiled(keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(2)]))
    callback = TensortapCallback(run, on_nonfinite="raise", include_collections=["outputs"])
    with pytest.raises(tt.NonFiniteError) as raised, callback:
        fit(model, callback)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert (raised.value.finding.layer, raised.value.finding.step) == ("log", 0)


@pytest.mark.skipif(ON_TORCH, reason="torch's tensors need no conversion")
def test_a_step_that_saves_nothing_hands_over_only_its_loss(run, monkeypatch):
    model, shapes, convert = linear(), {}, KerasHook._convert
    callback = TensortapCallback(run, watch=False, save_config=tt.SaveConfig(save_steps=[0]))
    at_batch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: shapes.setdefault(batch, [])
    )

    def counted(array):
        if keras.ops.is_tensor(array) or isinstance(array, keras.Variable):
            shapes[max(shapes)].append(tuple(array.shape))
        return convert(array)

    monkeypatch.setattr(KerasHook, "_convert", staticmethod(counted))
    fit(model, at_batch, callback)
    assert (BATCH, 2) in shapes[0]
    assert shapes[1] == shapes[2] == [()]


@pytest.mark.skipif(ON_TORCH, reason="tf.function is TensorFlow's")
def test_under_tf_function_one_warning_asks_for_run_eagerly(run):
    model, callback = linear(eager=False), TensortapCallback(run, **RAW)
    expected = list(by_numpy(*model.get_weights()))
    with pytest.warns(tt.TensortapWarning, match="run_eagerly=True") as caught, callback:
        fit(model, callback, validation_data=(X, Y))
    assert sum(one.category is tt.TensortapWarning for one in caught) == 1
    assert_recorded(run, expected, ["fc.kernel", "fc.bias", "loss"])


@pytest.mark.skipif(ON_TORCH, reason="torch's tensors need no conversion")
def test_a_tensor_of_tensorflow_is_shared_and_not_copied():
    tensor = keras.ops.arange(6.0)
    first, second = KerasHook._convert(tensor), KerasHook._convert(tensor)
    assert first.data_ptr() == second.data_ptr()
    assert torch.equal(first, torch.arange(6.0))


def test_wrong_options_are_refused(run):
    with pytest.raises(ValueError, match="each batch is a step"):
        TensortapCallback(run, auto_step=False)
    with pytest.raises(TypeError, match="save_config"):
        TensortapCallback(run, start_step=5)
    with pytest.raises(ValueError, match="'updates' needs a torch optimizer"):
        TensortapCallback(run, include_collections=["updates"])
    assert not run.exists()


@pytest.mark.skipif(ON_TORCH, reason="one backend is enough")
@pytest.mark.parametrize("imports", ["tensorflow, tensortap", "tensortap, tensorflow"])
def test_tensorflows_own_protobuf_does_no_harm(run, imports):
    code = f"""if True:
        import {imports}
        with tensortap.Hook({str(run)!r}) as hook:
            hook.save_scalar("x", tensorflow.constant(3))
        print(tensortap.create_trial({str(run)!r}).tensor("x").value(0))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (0, b"3\n")


@pytest.mark.skipif(not ON_TORCH, reason="TensorFlow's graphs hide their gradients")
@pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning")
def test_a_compiled_step_on_torch_has_its_gradients(tmp_path):
    """There Keras calls torch.autograd.grad, which sets no `.grad`."""
    model = linear()
    model.compile(keras.optimizers.SGD(RATE), "mse", jit_compile=True)
    expected = list(by_numpy(*model.get_weights()))
    with TensortapCallback(tmp_path, **RAW) as callback:
        fit(model, callback)
    trial = tt.create_trial(tmp_path)
    for step, values in enumerate(expected):
        for name in ("gradient/fc.kernel", "gradient/fc.bias"):
            np.testing.assert_allclose(trial.tensor(name).value(step), values[name], rtol=1e-4)
    assert not trial.tensor_names(regex="#")


@pytest.mark.parametrize("dead", [None, "conv", "hidden", "before_relu"])
def test_check_names_dead_units_and_is_quiet_without_them(run, dead):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.Conv2D(10, 3, activation="relu", name="conv"),
            layers.BatchNormalization(),
            layers.Flatten(),
            layers.Dense(20, activation="relu", name="hidden"),
            layers.Dense(20, name="before_relu"),
            layers.ReLU(name="relu"),
            layers.Dense(2),
        ]
    )
    if dead:
        bias = model.get_layer(dead).bias
        bias.assign(np.where(np.arange(bias.shape[0]) < 0.9 * bias.shape[0], -20.0, 1.0))
    images = np.random.default_rng(0).normal(size=(70 * 16, 6, 6, 1)).astype(np.float32)
    with TensortapCallback(run) as callback:
        compiled(model, keras.optimizers.Adam(3e-3))
        model.fit(images, images[:, 2, 2:4, 0], 16, verbose=0, callbacks=[callback])
    findings = tt.create_trial(run).check()
    layer = "relu" if dead == "before_relu" else dead
    assert [(one.rule, one.layer) for one in findings[:1]] == [("dead_relu", layer)] * bool(dead)
    assert all("(90%)" in one.message for one in findings[:1])


def test_dead_units_are_also_found_with_a_schedule_of_ones_own(run):
    bias = keras.initializers.Constant(np.r_[np.full(19, -100.0), 1])
    hidden = keras.layers.Dense(20, activation="relu", bias_initializer=bias, name="hidden")
    model = compiled(keras.Sequential([keras.Input((3,)), hidden, keras.layers.Dense(2)]))
    with TensortapCallback(run, save_config=tt.SaveConfig(save_interval=1)) as callback:
        model.fit(X, Y, len(X), epochs=4, verbose=0, callbacks=[callback])
    (finding,) = tt.create_trial(run).check("dead_relu")
    assert finding.tensor == "hidden_0/output_0"
