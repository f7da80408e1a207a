"""The Gluon adapter. Expected values are NumPy's, or those of an unrecorded run."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd

import tensortap as tt
from tensortap.integrations._gluon_hook import GluonHook
from tensortap.integrations.mxnet import attach

TRAIN, EVAL, PREDICT, GLOBAL = tt.modes
RAW = {
    "save_config": tt.SaveConfig(save_interval=1),
    "reduction_config": tt.ReductionConfig(save_raw_tensor=True),
    "include_collections": ["layers", "weights", "biases", "buffers", "gradients"],
}
RATE = 0.1
X = np.random.default_rng(0).normal(size=(3, 4, 3)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(3, 4, 2)).astype(np.float32)
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3) / 10


def with_trainer(net, init=None):
    mx.random.seed(0)
    net.initialize(init or mx.init.Xavier())
    return net, gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": RATE})


def linear():
    """Its shapes are unknown until its first call."""
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(2, weight_initializer=mx.init.Constant(nd.array(WEIGHT))))
    return with_trainer(net)


def train(net, trainer, criterion=None, hook=None):
    criterion = criterion or gluon.loss.L2Loss()
    for x, y in zip(X, Y, strict=True):
        with autograd.record():
            loss = criterion(net(nd.array(x)), nd.array(y))
        loss.backward()
        trainer.step(len(x))
        if hook:
            hook.save_tensor("labels", nd.array(y))
            hook.save_scalar("loss", loss.mean())


def by_numpy():
    weight, bias = WEIGHT, np.zeros(2)
    for x, y in zip(X, Y, strict=True):
        output = x @ weight.T + bias
        losses, slope = np.square(output - y).mean(1) / 2, (output - y) / 2
        yield {
            "0.weight": weight,
            "0.bias": bias,
            "HybridSequential_0/input_0": x,
            "HybridSequential_0/output_0": output,
            "0_0/input_0": x,
            "0_0/output_0": output,
            "L2Loss_0/input_0": output,
            "L2Loss_0/input_1": y,
            "L2Loss_0/output_0": losses,
            "gradient/0.weight": slope.T @ x,
            "gradient/0.bias": slope.sum(0),
            "labels": y,
            "loss": [losses.mean()],
        }
        weight, bias = weight - RATE * slope.T @ x / 4, bias - RATE * slope.sum(0) / 4


def assert_recorded(run, left_out=()):
    trial = tt.create_trial(run)
    assert trial.steps(GLOBAL) == trial.steps(TRAIN) == [0, 1, 2]
    for step, values in enumerate(by_numpy()):
        assert set(trial.tensor_names(step=step)) == set(values) - set(left_out)
        for name in trial.tensor_names(step=step):
            np.testing.assert_allclose(trial.tensor(name).value(step), values[name], 1e-5, 1e-6)


@pytest.mark.parametrize("gives_trainer", [True, False])
def test_layers_weights_gradients_and_saved_arrays_are_those_of_numpy(run, gives_trainer):
    (net, trainer), criterion = linear(), gluon.loss.L2Loss()
    with attach(net, run, trainer=trainer if gives_trainer else None, **RAW) as hook:
        hook.register_loss(criterion)
        train(net, trainer, criterion, hook)
    assert_recorded(run)
    assert "L2Loss_0/output_0" in tt.create_trial(run).tensor_names(collection="losses")


@pytest.mark.parametrize("has_run", [False, True])
def test_a_hybridized_block_gives_all_but_its_layers_and_one_warning(run, has_run):
    (net, trainer), criterion = linear(), gluon.loss.L2Loss()
    net.hybridize()
    if has_run:
        net(nd.array(X[0]))
    hook = attach(net, run, trainer=trainer, **RAW)
    hook.register_loss(criterion)
    with pytest.warns(tt.TensortapWarning, match="hybridize") as caught, hook:
        train(net, trainer, criterion, hook)
    assert sum(one.category is tt.TensortapWarning for one in caught) == 1
    assert_recorded(run, left_out=["0_0/input_0", "0_0/output_0"])


class Net(gluon.Block):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = gluon.nn.Conv2D(16, 3, activation="relu"), gluon.nn.BatchNorm()
        self.dense = gluon.nn.Dense(2, in_units=2)

    def forward(self, x):
        return self.dense(self.dense(self.norm(self.conv(x)).mean((2, 3))[:, :2]))


def test_a_convolutional_net_trains_as_unrecorded_and_its_modes_follow_autograd(run):
    images = nd.array(np.random.default_rng(2).normal(size=(2, 16, 6, 6)))

    def session(net, trainer):
        for _ in range(2):
            with autograd.record():
                loss = net(images).square().sum()
            loss.backward()
            trainer.step(2)
            net(images)
        return [parameter.data().asnumpy() for parameter in net.collect_params().values()]

    plain = session(*with_trainer(Net()))
    net, trainer = with_trainer(Net())
    with attach(net, run, trainer=trainer, **RAW):
        for ours, theirs in zip(session(net, trainer), plain, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    assert not net._forward_hooks

    trial = tt.create_trial(run)
    assert [trial.mode(step) for step in trial.steps(GLOBAL)] == [TRAIN, EVAL, TRAIN, EVAL]
    assert trial.tensor_names(collection="buffers") == ["norm.running_mean", "norm.running_var"]
    expected = {
        "conv.weight": net.conv.weight.data(),
        "conv_0/output_0": net.conv(images),
        "conv.act_0/output_0": net.conv(images),
        "norm_0/output_0": net.norm(net.conv(images)),
        "dense_1/output_0": net(images),
    }
    for name, value in expected.items():
        np.testing.assert_array_equal(trial.tensor(name).value(1, EVAL), value.asnumpy(), name)


def test_micro_batches_are_one_step_with_their_summed_gradient(run):
    net, trainer = linear()
    net.collect_params().setattr("grad_req", "add")
    with attach(net, run, trainer=trainer, **RAW):
        for x in X:
            with autograd.record():
                total = net(nd.array(x)).sum()
            total.backward()
        trainer.step(1)
        net.collect_params().zero_grad()
    trial, expected = tt.create_trial(run), np.tile(X.sum((0, 1)), (2, 1))
    assert trial.steps() == [0]
    np.testing.assert_allclose(trial.tensor("gradient/0.weight").value(0), expected, 1e-5)
    np.testing.assert_array_equal(trial.tensor("0_2/input_0").value(0), X[2])


def test_save_tensor_takes_any_ndarray_as_it_is_at_the_call(run):
    dense = np.array([[0, 2], [0, 0]], np.float32)
    arrays = {
        "dense": nd.array(dense),
        "half": nd.array(dense, dtype="float16"),
        "whole": nd.array(dense, dtype="int64"),
        "csr": nd.array(dense).tostype("csr"),
        "rows": nd.array(dense).tostype("row_sparse"),
        "numpy": mx.np.array(dense),
    }
    with attach(linear()[0], run) as hook:
        for name, array in arrays.items():
            hook.save_tensor(name, array)
        arrays["dense"][:] = 9
    for name, array in arrays.items():
        value = tt.create_trial(run).tensor(name).value(0)
        np.testing.assert_array_equal(value, dense)
        assert value.dtype == array.dtype


def test_the_watch_names_the_layer_that_made_a_nan(run):
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Dense(2), gluon.nn.Lambda("log"), gluon.nn.Dense(2))
    net, trainer = with_trainer(net)
    with pytest.raises(tt.NonFiniteError) as raised, attach(net, run, on_nonfinite="raise"):
        train(net, trainer)
    assert (raised.value.finding.layer, raised.value.finding.step) == ("1", 0)


def test_a_step_that_saves_nothing_hands_over_no_weight_gradient_or_inner_value(run, monkeypatch):
    net, shapes, convert = gluon.nn.Sequential(), [], GluonHook._convert
    net.add(gluon.nn.Dense(5), gluon.nn.Dense(2))
    net, trainer = with_trainer(net)

    def counted(array):
        shapes.append(array.shape)
        return convert(array)

    with attach(net, run, trainer=trainer, watch=False):
        for _ in range(3):  # Of the next three steps, 9 to 11, none is saved.
            train(net, trainer)
        monkeypatch.setattr(GluonHook, "_convert", staticmethod(counted))
        train(net, trainer)
    assert set(shapes) == {(4, 3), (4, 2)}  # The root's own, which are shared and not read.


def test_wrong_arguments_are_refused_before_anything_is_written(run):
    with pytest.raises(TypeError, match=r"block must be an mxnet\.gluon\.Block"):
        attach(object(), run)
    with pytest.raises(TypeError, match=r"trainer must be an mxnet\.gluon\.Trainer"):
        attach(linear()[0], run, trainer="sgd")
    assert not run.exists()


@pytest.mark.parametrize("is_dead", [False, True])
def test_check_names_dead_units_and_is_quiet_without_them(run, is_dead):
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Dense(20, activation="relu", in_units=3), gluon.nn.Dense(2))
    net, trainer = with_trainer(net)
    if is_dead:
        net[0].bias.set_data(nd.array([-20] * 18 + [1, 1]))
    with attach(net, run, trainer=trainer) as hook:
        for _ in range(70):
            x = nd.random.normal(shape=(16, 3))
            with autograd.record():
                loss = gluon.loss.L2Loss()(net(x), x[:, :2])
            loss.backward()
            trainer.step(len(x))
            hook.save_scalar("loss", loss.mean())
    findings = tt.create_trial(run).check()
    assert [one.rule for one in findings[:1]] == ["dead_relu"] * is_dead
    assert all("18 of its 20 units" in one.message for one in findings[:1])
