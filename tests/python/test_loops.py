"""Loops that do not call the model, or whose optimizer is wrapped, replaced or in eval mode."""

import copy
import gc

import pytest
import torch
from support import EVAL, EVERY_STEP, TRAIN, array, assert_equal, attach_raw, mlp, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensortap as tt

WATCHES = [False, "light", "full"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def update(model, optimizer, call=None, parts=2):
    """One update of several micro-batches. Returns the first weight before it, and its gradient."""
    weight = next(model.parameters())
    before = array(weight)
    model.zero_grad()
    for _ in range(parts):
        (call or model)(torch.randn(3, 4)).square().mean().backward()
    optimizer.step()
    return before, array(weight.grad)


def assert_updates(run, updates, name="0.weight", steps=None):
    trial = tt.create_trial(run)
    steps = list(range(len(updates))) if steps is None else steps
    assert trial.tensor(name).steps(TRAIN) == steps
    for step in steps:
        assert_equal(trial.tensor(name).value(step), updates[step][0])
        assert_equal(trial.tensor(f"gradient/{name}").value(step), updates[step][1])


@pytest.mark.filterwarnings("ignore:tensortap.*No call was seen of 'Sequential'")
@pytest.mark.parametrize("watch", WATCHES)
def test_a_loop_that_calls_forward_has_a_step_for_each_update(run, watch):
    model, config = mlp(), tt.SaveConfig(save_interval=3)
    optimizer = sgd(model)
    with attach_raw(model, run, optimizer=optimizer, watch=watch, save_config=config):
        updates = [update(model, optimizer, model.forward) for _ in range(7)]
    assert_updates(run, updates, steps=[0, 3, 6])
    names = tt.create_trial(run).tensor_names(step=6, collection="outputs")
    assert names == [f"{layer}_{call}/output_0" for call in range(2) for layer in range(3)]


@pytest.mark.filterwarnings("ignore:tensortap.*No call was seen")
def test_without_an_optimizer_each_backward_pass_of_such_a_loop_is_a_step(run):
    model = mlp()
    with attach_raw(model, run):
        updates = [update(model, sgd(model), model.forward, parts=1) for _ in range(3)]
        model.eval()
        for _ in range(4):
            model.forward(torch.randn(3, 4))
    assert_updates(run, updates)
    assert tt.create_trial(run).steps(EVAL) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:tensortap.*No call was seen")
def test_a_loop_that_calls_no_module_has_a_step_for_each_update(run):
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer = sgd(model)
    with attach_raw(model, run, optimizer=optimizer):
        updates = [update(model, optimizer, lambda x: x @ model[0].weight.T) for _ in range(3)]
    assert_updates(run, updates)


class WithoutConstructor(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.base = torch.optim.SGD(parameters, 0.1)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def step(self, closure=None):
        self.base.step(closure)


class NoOptimizerAtAll:
    def __init__(self, parameters):
        first, *others = parameters
        self.parts = [torch.optim.SGD([first], 0.1), torch.optim.Adam(others)]

    def step(self):
        for part in self.parts:
            part.step()


class StepsOnlyItsBase(torch.optim.Optimizer):
    """As in SAM, the loop calls a method other than `step`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = torch.optim.SGD(self.param_groups, 0.1)
        self.step = self.base_optimizer.step


class UpdatesByItself(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.param_groups, self.state = [{"params": list(parameters)}], {}

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad


class CallsSuper(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    "make", [WithoutConstructor, NoOptimizerAtAll, StepsOnlyItsBase, UpdatesByItself, CallsSuper]
)
def test_a_wrapper_of_any_make_ends_the_steps(run, make):
    model = mlp()
    torch.optim.Adam(model.parameters())  # From now on, Adam.step runs the hooks too.
    optimizer = make(model.parameters())
    with attach_raw(model, run, optimizer=optimizer):
        updates = [update(model, optimizer) for _ in range(3)]
    assert_updates(run, updates)
    trial = tt.create_trial(run)
    assert not trial.tensor_names(regex="#")
    assert_equal(trial.tensor("update/0.weight").value(1), updates[2][0] - updates[1][0])


def test_a_scheduler_is_no_optimizer(run):
    model = mlp()
    with pytest.raises(TypeError, match="optimizer"):
        tt.attach(model, run, optimizer=torch.optim.lr_scheduler.StepLR(sgd(model), 1))


def test_steps_go_on_after_an_exception_in_the_update(run):
    model = mlp()
    optimizer = sgd(model)
    with attach_raw(model, run, optimizer=optimizer):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        updates = [update(model, optimizer) for _ in range(3)]
    assert_updates(run, updates)


@pytest.mark.parametrize("keeps_old", [False, True])
@pytest.mark.parametrize("registers_new", [False, True])
def test_steps_go_on_after_the_optimizer_is_replaced(run, keeps_old, registers_new):
    model = mlp()
    optimizers = [sgd(model)]
    with attach_raw(model, run, optimizer=optimizers[0]) as hook:
        updates = [update(model, optimizers[0]) for _ in range(2)]
        optimizers = [*optimizers[:keeps_old], torch.optim.Adam(model[0].parameters())]
        gc.collect()
        if registers_new:
            hook.register_optimizer(optimizers[-1])
        updates += [update(model, optimizers[-1]) for _ in range(3)]
    assert_updates(run, updates)
    assert 4 in tt.create_trial(run).tensor("optimizer/0.weight/exp_avg").steps()


def test_two_optimizers_of_the_same_parameters_may_take_turns(run):
    model = mlp()
    first, second = sgd(model), torch.optim.Adam(model.parameters())
    with attach_raw(model, run, optimizer=first) as hook:
        hook.register_optimizer(second)
        updates = [update(model, one) for one in [first] * 3 + [second] * 3]
    assert_updates(run, updates)


def test_the_first_optimizer_may_return_after_another_has_stepped_once(run):
    model = mlp()
    optimizer = sgd(model)
    with attach_raw(model, run, optimizer=optimizer):
        updates = [update(model, sgd(model) if step == 2 else optimizer) for step in range(6)]
    assert_updates(run, updates)


def test_each_iteration_may_make_a_new_optimizer(run):
    model = mlp()
    with attach_raw(model, run, optimizer=sgd(model)) as hook:
        updates = [update(model, sgd(model)) for _ in range(20)]
        assert len(hook._hooks.optimizers) <= 2
    assert_updates(run, updates)


def test_weights_that_are_moved_and_put_back_are_no_updates(run):
    model = mlp()
    optimizer = sgd(model)

    def as_in_sam(x):
        model(x).sum().backward()
        kept = copy.deepcopy(model.state_dict())
        for parameter in model.parameters():
            parameter.data += torch.rand_like(parameter)
        model(x).sum().backward()
        model.load_state_dict(kept)
        return torch.zeros((), requires_grad=True)

    with attach_raw(model, run, optimizer=optimizer):
        updates = [update(model, optimizer, as_in_sam, parts=8) for _ in range(2)]
    assert_updates(run, updates)


@pytest.mark.parametrize("watch", WATCHES)
def test_a_gradient_that_the_loop_replaces_is_the_one_that_is_saved(run, watch):
    model, updates = mlp(), []
    optimizer, weight = sgd(model), model[0].weight
    with attach_raw(model, run, optimizer=optimizer, watch=watch):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).sum().backward()
            weight.grad = weight.grad.flip(0) + 1
            updates.append((array(weight), array(weight.grad)))
            optimizer.step()
    assert_updates(run, updates)


@pytest.mark.parametrize("watch", WATCHES)
@pytest.mark.parametrize("way", ["functional_call", "checkpoint"])
def test_a_model_that_is_called_through_a_function_keeps_its_gradients(run, way, watch):
    model = mlp()
    optimizer = sgd(model)

    def call(x):
        if way == "checkpoint":
            return checkpoint(model, x.requires_grad_(), use_reentrant=True)
        return torch.func.functional_call(model, {k: 2 * p for k, p in model.named_parameters()}, x)

    with attach_raw(model, run, optimizer=optimizer, watch=watch):
        updates = [update(model, optimizer, call) for _ in range(3)]
    assert_updates(run, updates)


def test_rollouts_do_not_keep_the_pass_that_trains_from_being_saved(run):
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer = sgd(model)
    with (  # noqa: PT031
        pytest.warns(tt.TensortapWarning, match="1000 forwards"),
        attach_raw(model, run, optimizer=optimizer),
    ):
        with torch.no_grad():
            for _ in range(1100):
                model(torch.randn(1, 4))
        (output := model(torch.randn(7, 4))).sum().backward()
        optimizer.step()
    trial = tt.create_trial(run)
    names = trial.tensor_names(regex="^0_.*/output_0")
    assert len(names) < 1010
    assert_equal(trial.tensor(max(names, key=lambda name: int(name[2:-9]))).value(0), output)


@pytest.mark.filterwarnings("ignore:tensortap.*No call was seen")
def test_an_evaluation_may_call_a_layer_as_often_as_training_does(run):
    model = nn.ModuleDict({"tower": nn.Linear(4, 2)})
    optimizer = sgd(model)

    def siamese(x):
        return model["tower"](x) - model["tower"](x.flip(0))

    with attach_raw(model, run, optimizer=optimizer):
        update(model, optimizer, siamese)
        model.eval()
        for _ in range(3):
            siamese(torch.randn(3, 4))
    assert tt.create_trial(run).steps(EVAL) == [0, 1, 2]


def test_a_best_loss_that_starts_at_infinity_is_no_alarm(run):
    with tt.Hook(run) as hook:
        for name in ("best_loss", "valLossBest", "lowest val loss"):
            hook.save_scalar(name, float("inf"))
    assert tt.create_trial(run).first_nonfinite() is None


def test_an_optimizer_that_starts_late_does_not_hold_up_the_steps(run):
    model, critic = mlp(), nn.Linear(2, 1)
    optimizer, unused = sgd(model), sgd(critic)
    with tt.attach(model, run, optimizer=optimizer) as hook:
        hook.register_optimizer(unused)
        for _ in range(40):
            hook.save_scalar("loss", train(model, 1, optimizer)[0])
    assert len(tt.create_trial(run).tensor("loss").steps()) == 40 - 15


def test_updates_by_hand_beside_a_registered_optimizer_get_a_warning_and_steps(run):
    model = mlp()
    unused = sgd(model)

    def loop(hook):
        for _ in range(20):
            hook.save_scalar("loss", train(model, 1)[0])
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad

    with (
        tt.attach(model, run, optimizer=unused) as hook,
        pytest.warns(tt.TensortapWarning, match="no registered optimizer steps"),
    ):
        loop(hook)
    assert len(tt.create_trial(run).tensor("loss").steps()) == 20 - 6


def test_long_accumulation_is_one_step_without_a_warning(run):
    model = mlp()
    optimizer = sgd(model)
    with attach_raw(model, run, optimizer=optimizer):
        updates = [update(model, optimizer, parts=100) for _ in range(2)]
    assert_updates(run, updates)


def test_a_forgotten_step_is_noticed_after_a_few_updates(run):
    model = mlp()
    with (
        tt.attach(model, run, auto_step=False),
        pytest.warns(tt.TensortapWarning, match=r"updates of the weights\. Call the hook's step"),
    ):
        train(model, 40, sgd(model))


@pytest.mark.filterwarnings("ignore:tensortap.*one step has passed", "ignore:.*saved over")
def test_a_step_that_never_ends_stops_growing(run):
    model = nn.Sequential(nn.Identity())
    with tt.attach(model, run, auto_step=False) as hook:
        for number in range(12_000):
            model(torch.ones(1))
            hook.save_scalar("number", number)
    trial = tt.create_trial(run)
    assert len(trial.tensor_names(regex="^0_")) == 1000
    assert len(trial.tensor_names(regex="^number")) == 10_000


def test_training_in_eval_mode_gets_a_warning_and_its_weights_are_saved(run):
    model = mlp().eval()
    optimizer = sgd(model)
    with attach_raw(model, run, optimizer=optimizer, save_config=tt.SaveConfig(save_interval=2)):
        with pytest.warns(tt.TensortapWarning, match=r"stepped in EVAL step 0.*train\(\)"):
            updates = [update(model, optimizer, parts=1)]
        updates += [update(model, optimizer, parts=1) for _ in range(4)]
    weight = tt.create_trial(run).tensor("0.weight")
    assert weight.steps(EVAL) == [0, 2, 4]
    assert_equal(weight.value(4, EVAL), updates[4][0])


def test_the_mode_is_that_of_the_shallow_copy_that_is_called(run):
    model = mlp().eval()
    with tt.attach(model, run, save_config=EVERY_STEP):
        train(copy.copy(model).train(), 2)
    assert tt.create_trial(run).steps(TRAIN) == [0, 1]


def train_gan(generator, critic, optimizers, steps, critic_updates=1):
    """The order of PyTorch's DCGAN example. Returns the gradients that each update used."""
    used = []
    for _ in range(steps):
        for _ in range(critic_updates):
            critic.zero_grad()
            critic(torch.randn(3, 2)).mean().backward()
            fake = generator(torch.randn(3, 4))
            (-critic(fake.detach()).mean()).backward()
            of_critic = array(critic.weight.grad)
            nn.utils.clip_grad_norm_(critic.parameters(), 1e-3)
            optimizers[1].step()
        generator.zero_grad()
        critic(fake).mean().backward()
        used.append({"critic.weight": of_critic, "0.weight": array(generator[0].weight.grad)})
        optimizers[0].step()
    return used


@pytest.mark.parametrize("critic_updates", [1, 3])
def test_a_gans_gradients_are_those_that_its_optimizers_used(run, critic_updates):
    generator, critic = mlp(), nn.Linear(2, 1)
    optimizers = sgd(generator), sgd(critic)
    with attach_raw(generator, run, optimizer=optimizers[0]) as hook:
        hook.register_module(critic, "critic")
        hook.register_optimizer(optimizers[1])
        used = train_gan(generator, critic, optimizers, 3, critic_updates)
    trial = tt.create_trial(run)
    assert trial.steps() == [0, 1, 2]
    for step, gradients in enumerate(used):
        calls = trial.tensor_names(step=step, regex=r"^critic_\d/output")
        assert len(calls) == 2 * critic_updates + 1
        for name, gradient in gradients.items():
            assert_equal(trial.tensor(f"gradient/{name}").value(step), gradient)


@pytest.mark.parametrize("watch", ["light", "full"])
def test_the_watch_keeps_the_gradients_that_the_optimizers_used(run, watch):
    generator, critic, findings = mlp(), nn.Linear(2, 1), []
    optimizers = sgd(generator), sgd(critic)
    options = {"watch": watch, "on_nonfinite": findings.append}
    with tt.attach(generator, run, optimizer=optimizers[0], **options) as hook:
        hook.register_module(critic, "critic")
        hook.register_optimizer(optimizers[1])
        used = train_gan(generator, critic, optimizers, 5)
        generator(torch.full((3, 4), torch.nan))
    for name in used[0]:
        kept = tt.create_trial(run).tensor(f"gradient/{name}")
        norms = [kept.reduction_value(step, "l2") for step in range(5)]
        assert norms == pytest.approx([(one[name] ** 2).sum() ** 0.5 for one in used], rel=1e-5)
