"""The callbacks, under the real Hugging Face Trainer and the real Lightning."""

import os
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import transformers
from support import EVAL, EVERY_STEP, RAW, TRAIN, assert_equal, mlp, run_on_two_ranks, run_python
from torch.utils.data import DataLoader

import tensortap as tt
from tensortap.integrations import huggingface, lightning

# GPT-2 gives its attention's dropout rate to a fused kernel, and never calls that module.
pytestmark = pytest.mark.filterwarnings(
    r"ignore:tensortap.* of 'transformer.h.0.attn.attn_dropout'\. If", "ignore:.*LeafSpec"
)
OPTIONS = {"save_config": EVERY_STEP, "reduction_config": RAW, "save_all": True}


def assert_recorded(run, name, seen):
    """`seen` has the parameter before and after each update, and its gradient, by step."""
    trial = tt.create_trial(run)
    for step, (before, gradient, after) in seen.items():
        assert_equal(trial.tensor(name).value(step), before)
        np.testing.assert_allclose(trial.tensor(f"gradient/{name}").value(step), gradient, 1e-6)
        assert_equal(trial.tensor(f"update/{name}").value(step), after - before)


class HuggingFaceWitness(transformers.TrainerCallback):
    name = "transformer.ln_f.weight"

    def __init__(self):
        self.seen = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        parameter = model.get_parameter(self.name)
        self.seen[state.global_step] = [parameter.detach().clone(), parameter.grad.clone()]

    def on_optimizer_step(self, args, state, control, model, **_):
        self.seen[state.global_step].append(model.get_parameter(self.name).detach().clone())


def huggingface_trainer(folder, *callbacks, kind=transformers.Trainer, **arguments):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    defaults = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "max_grad_norm": 0,
        "max_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "logging_steps": 1,
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=rows,
        eval_dataset=rows[:6],
        callbacks=list(callbacks),
    )


def test_huggingface_steps_are_the_trainers_and_validation_is_eval(tmp_path, run):
    witness = HuggingFaceWitness()
    trainer = huggingface_trainer(tmp_path, huggingface.TensortapCallback(run, **OPTIONS), witness)
    trainer.train()
    trainer.evaluate()
    plain = huggingface_trainer(tmp_path / "plain")
    plain.train()
    assert all(map(torch.equal, trainer.model.parameters(), plain.model.parameters()))

    trial = tt.create_trial(run)
    assert trial.steps(TRAIN) == list(witness.seen) == [0, 1, 2, 3]
    assert [trial.mode(step) for step in range(10)] == 2 * [TRAIN, TRAIN, EVAL, EVAL, EVAL]
    assert len(trial.steps(EVAL)) == 6
    assert_recorded(run, witness.name, witness.seen)
    first, second = (trial.tensor(f"GPT2LMHeadModel_{call}/output_loss") for call in (0, 1))
    logged = next(row for row in trainer.state.log_history if "eval_loss" in row)["eval_loss"]
    assert np.mean([first.value(step, EVAL) for step in range(3)]) == pytest.approx(logged, 1e-5)
    assert second.steps(TRAIN) == [0, 1, 2, 3]


def test_huggingface_resumes_over_the_abandoned_steps(tmp_path, run):
    huggingface_trainer(tmp_path, huggingface.TensortapCallback(run, **OPTIONS)).train()
    witness = HuggingFaceWitness()
    callback = huggingface.TensortapCallback(run, overwrite=True, **OPTIONS)
    trainer = huggingface_trainer(tmp_path, callback, witness, max_steps=3, weight_decay=0.5)
    trainer.train(str(tmp_path / "checkpoint-2"))
    trial = tt.create_trial(run)
    assert list(witness.seen) == [2]
    assert trial.steps(TRAIN) == [0, 1, 2]
    assert trial.steps(EVAL)[:3] == [0, 1, 2]
    assert_recorded(run, witness.name, witness.seen)


def test_huggingface_starts_again_after_a_failure(tmp_path, run):
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        huggingface_trainer(tmp_path, huggingface.TensortapCallback(run), Failing()).train()
    huggingface_trainer(tmp_path, huggingface.TensortapCallback(run, overwrite=True)).train()
    assert tt.create_trial(run).tensor("GPT2LMHeadModel_0/output_loss").steps() == [0, 1, 2, 3]


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = mlp()
        self.seen, self.validation_losses = {}, []

    def forward(self, x):
        """For inference alone, as Lightning advises."""
        return self.net(x).argmax(-1)

    def training_step(self, x):
        return self.net(x).square().mean()

    def validation_step(self, x):
        self.validation_losses.append(self.net(x).square().mean())
        return self.validation_losses[-1]

    def on_before_optimizer_step(self, _optimizer):
        self.step, weight = self.global_step, self.net[0].weight
        self.seen[self.step] = [weight.detach().clone(), weight.grad.clone()]

    def on_train_batch_end(self, *_):
        if self.seen and len(self.seen[self.step]) == 2:
            self.seen[self.step].append(self.net[0].weight.detach().clone())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(model, folder, *callbacks, checkpoint=None, **arguments):
    defaults = {"accumulate_grad_batches": 2, "max_epochs": 2, "accelerator": "cpu"}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = pl.Trainer(callbacks=[*callbacks, saving], **defaults | quiet | arguments)
    rows = torch.randn(8, 4)
    trainer.fit(model, DataLoader(rows, 2), DataLoader(rows[:6], 2), ckpt_path=checkpoint)
    return trainer


def test_lightning_steps_are_the_trainers_and_validation_is_eval(tmp_path, run):
    model = Lit()
    trainer = fit(
        model, tmp_path, lightning.TensortapCallback(run, **OPTIONS), gradient_clip_val=1e-3
    )
    trial = tt.create_trial(run)
    assert trial.steps(TRAIN) == list(model.seen) == [0, 1, 2, 3]
    assert [trial.mode(step) for step in range(10)] == 2 * [TRAIN, TRAIN, EVAL, EVAL, EVAL]
    assert_recorded(run, "net.0.weight", model.seen)
    # The first two are the sanity check's.
    assert list(trial.tensor("loss").values(EVAL).values()) == model.validation_losses[2:]
    trainer.validate(model, DataLoader(torch.randn(2, 4), 2), verbose=False)
    assert not model.net[0]._forward_hooks


def test_lightning_resumes_over_the_abandoned_steps(tmp_path, run):
    fit(Lit(), tmp_path, lightning.TensortapCallback(run, **OPTIONS), max_epochs=3)
    model = Lit()
    callback = lightning.TensortapCallback(run, **OPTIONS)
    fit(model, tmp_path, callback, checkpoint=tmp_path / "step=2.ckpt", accumulate_grad_batches=4)
    trial = tt.create_trial(run)
    assert list(model.seen) == [2]
    assert (trial.steps(TRAIN), trial.steps(EVAL)) == ([0, 1, 2], list(range(6)))
    assert_recorded(run, "net.0.weight", model.seen)


def test_lightning_keeps_count_through_a_validation_amid_micro_batches(tmp_path, run):
    model = Lit()
    fit(model, tmp_path, lightning.TensortapCallback(run, **OPTIONS), val_check_interval=3)
    weight = tt.create_trial(run).tensor("net.0.weight")
    assert_equal(weight.value(3), model.seen[3][0])


def test_the_callback_also_serves_pytorch_lightning(run):
    code = """
        import sys, pytorch_lightning as pl, torch
        from tensortap.integrations.lightning import TensortapCallback

        class Lit(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.fc = torch.nn.Linear(2, 1)
            def training_step(self, x):
                return self.fc(x).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        pl.Trainer(
            max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
            callbacks=[TensortapCallback(sys.argv[1])],
        ).fit(Lit(), torch.utils.data.DataLoader(torch.ones(3, 2)))
    """
    result = run_python(code, run)
    assert result.returncode == 0, result.stderr
    assert tt.create_trial(run).tensor("loss").steps() == [0, 1, 2]


@pytest.mark.parametrize("module", [huggingface, lightning])
def test_wrong_options_are_refused_at_once(run, module):
    with pytest.raises(tt.TensortapError, match="takes its steps from the trainer"):
        module.TensortapCallback(run, resume_from_step=3)
    with pytest.raises(tt.TensortapError, match="save_config"):
        module.TensortapCallback(run, start_step=3)
    with pytest.raises(tt.TensortapError, match="only while"):
        module.TensortapCallback(run).hook.step()


def test_lightning_keeps_what_is_saved_at_a_batchs_end_in_its_step(tmp_path, run):
    callback = lightning.TensortapCallback(run)

    class Saving(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            callback.hook.save_scalar("updates so far", trainer.global_step)

    fit(Lit(), tmp_path, callback, Saving(), accumulate_grad_batches=1)
    saved = tt.create_trial(run).tensor("updates so far").values()
    assert saved == {step: step + 1 for step in range(8)}


def test_huggingface_keeps_count_though_another_callback_saves_and_samples(tmp_path, run):
    callback = huggingface.TensortapCallback(run)

    class Sampling(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                model.eval()(torch.zeros(1, 4, dtype=torch.long))
            if state.global_step == 2:
                callback.hook.save_scalar("count", state.global_step)

    huggingface_trainer(tmp_path, callback, Sampling(), eval_strategy="no").train()
    trial = tt.create_trial(run)
    assert trial.tensor("GPT2LMHeadModel_0/output_loss").steps(TRAIN) == [0, 1, 2, 3]
    assert trial.tensor("count").values(TRAIN) == {2: 2}
    assert trial.steps(EVAL) == [0]


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


class OwnLoss(transformers.Trainer):
    """Like DPOTrainer, it optimizes another loss than the model's."""

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        loss = 3 + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize("kind", [transformers.Trainer, OwnLoss])
@pytest.mark.parametrize("parts", [1, 3])
def test_huggingfaces_loss_is_the_one_that_it_logs(tmp_path, run, kind, parts):
    callback = huggingface.TensortapCallback(run)
    trainer = huggingface_trainer(tmp_path, callback, kind=kind, gradient_accumulation_steps=parts)
    trainer.train()
    loss = tt.create_trial(run).tensor("loss")
    assert list(loss.values(TRAIN).values()) == pytest.approx(logged(trainer, "loss"), rel=1e-4)
    rounds = np.reshape(list(loss.values(EVAL).values()), (2, 3)).mean(1)
    assert rounds == pytest.approx(logged(trainer, "eval_loss"), rel=1e-4)
    assert "training_step" not in vars(trainer)


def test_huggingfaces_accumulation_is_no_overfitting(tmp_path, run):
    options = {"max_steps": 12, "gradient_accumulation_steps": 4, "learning_rate": 1e-3}
    huggingface_trainer(tmp_path, huggingface.TensortapCallback(run), **options).train()
    assert tt.create_trial(run).check(tt.rules.Overfit()) == []


def test_huggingfaces_retry_with_a_smaller_batch_replaces_its_attempt(tmp_path, run):
    def overflow(_module, _args, kwargs):
        if len(kwargs["input_ids"]) > 1 and trainer.state.global_step == 2:
            raise RuntimeError("CUDA out of memory.")

    options = {"auto_find_batch_size": True, "eval_strategy": "no", "save_strategy": "no"}
    trainer = huggingface_trainer(tmp_path, huggingface.TensortapCallback(run), **options)
    trainer.model.register_forward_pre_hook(overflow, with_kwargs=True)
    trainer.train()
    loss = tt.create_trial(run).tensor("loss").values()
    assert list(loss.values()) == pytest.approx(logged(trainer, "loss")[-4:], rel=1e-4)


def test_each_trial_of_a_search_gets_a_run_of_its_own(tmp_path, run):
    def with_fresh_models(model, arguments, **others):
        return transformers.Trainer(
            None, arguments, model_init=lambda: type(model)(model.config), **others
        )

    callback = huggingface.TensortapCallback(run)
    trainer = huggingface_trainer(tmp_path, callback, kind=with_fresh_models, save_strategy="no")
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-2)},
        n_trials=2,
        backend="optuna",
    )
    for trial in ("run-0", "run-1"):
        assert tt.create_trial(run / trial).tensor("loss").steps(TRAIN) == [0, 1, 2, 3]


def test_a_second_training_keeps_the_first(tmp_path, run):
    trainer = huggingface_trainer(tmp_path, huggingface.TensortapCallback(run))
    trainer.train()
    first = logged(trainer, "loss")
    with pytest.warns(tt.TensortapWarning, match="training-2"):
        trainer.train()
    for folder, losses in ((run, first), (run / "training-2", logged(trainer, "loss"))):
        recorded = tt.create_trial(folder).tensor("loss").values(TRAIN)
        assert list(recorded.values()) == pytest.approx(losses, rel=1e-4)


def test_lightnings_loss_is_the_mean_of_its_micro_batches(tmp_path, run):
    class Noting(Lit):
        def training_step(self, x):
            losses.append(super().training_step(x))
            return losses[-1]

    losses = []
    callback = lightning.TensortapCallback(run)
    fit(Noting(), tmp_path, callback, accumulate_grad_batches=3, max_epochs=1)
    trial = tt.create_trial(run)
    expected = [sum(losses[:3]).item() / 3, losses[3].item()]  # The last step is short.
    assert list(trial.tensor("loss").values(TRAIN).values()) == pytest.approx(expected)
    assert not trial.has_tensor("loss#1")


def test_each_fold_may_have_a_new_callback_for_the_same_folder(tmp_path, run):
    fit(Lit(), tmp_path / "1", lightning.TensortapCallback(run))
    with pytest.warns(tt.TensortapWarning, match="training-2"):
        fit(Lit(), tmp_path / "2", lightning.TensortapCallback(run), max_epochs=1)
    assert tt.create_trial(run).tensor("loss").steps() == [0, 1, 2, 3]
    assert tt.create_trial(run / "training-2").tensor("loss").steps() == [0, 1]


def test_a_failed_trainer_may_go_on_with_another_callback(tmp_path, run):
    class Fails(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = huggingface_trainer(tmp_path, first := huggingface.TensortapCallback(run), Fails())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(first)
    trainer.remove_callback(Fails)
    trainer.add_callback(huggingface.TensortapCallback(run))
    trainer.train()
    loss = tt.create_trial(run).tensor("loss")
    assert [loss.value(step) for step in range(4)] == pytest.approx(logged(trainer, "loss"))


class AccumulatesByHand(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.losses = False, []

    def training_step(self, x, index):
        self.losses.append((loss := self.net(x).square().mean()).item())
        self.manual_backward(loss / 2)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_lightnings_loss_is_whole_if_the_module_accumulates_by_hand(tmp_path, run):
    model = AccumulatesByHand()
    fit(model, tmp_path, lightning.TensortapCallback(run), accumulate_grad_batches=1)
    loss = tt.create_trial(run).tensor("loss")
    expected = np.reshape(model.losses, (4, 2)).mean(1)
    assert [loss.value(step) for step in range(4)] == pytest.approx(expected)


class Gan(pl.LightningModule):
    """The critic trains from the sixth batch on, so that batches then begin on odd steps."""

    def __init__(self, counts_updates=True):
        super().__init__()
        self.automatic_optimization, self.counts_updates = False, counts_updates
        self.generator, self.critic = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        self.used, self.losses = [], []

    def update(self, optimizer, part, loss_of):
        self.toggle_optimizer(optimizer)
        self.manual_backward(loss := loss_of().square().mean())
        self.used.append(part.weight.grad.clone())
        self.losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def training_step(self, x, index):
        first, second = self.optimizers(use_pl_optimizer=self.counts_updates)
        self.update(first, self.generator, lambda: self.critic(self.generator(x)))
        if index >= 5:
            self.update(second, self.critic, lambda: self.critic(x))

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01) for part in (self.generator, self.critic)]


@pytest.mark.filterwarnings("ignore:tensortap.*No gradient came")
@pytest.mark.parametrize("counts_updates", [True, False])
def test_lightning_saves_on_schedule_however_global_step_moves(run, counts_updates):
    model, options = Gan(counts_updates), OPTIONS | {"save_config": tt.SaveConfig(save_interval=4)}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    callbacks = [lightning.TensortapCallback(run, **options)]
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(model, DataLoader(torch.randn(20, 4), 2))
    trial = tt.create_trial(run)
    steps, saved = (
        ([0, 1, 2, 3, 4, 5, 7, 9, 11, 13], [0, 4, 9, 13])
        if counts_updates
        else (range(10), [0, 4, 8])
    )
    assert trial.tensor("loss").steps() == list(steps)
    assert trial.tensor("generator.weight").steps() == saved
    last = 5 + 2 * (list(steps).index(saved[-1]) - 5)
    for place, (part, loss) in enumerate([("generator", "loss"), ("critic", "loss#1")], last):
        assert_equal(trial.tensor(f"gradient/{part}.weight").value(saved[-1]), model.used[place])
        assert trial.tensor(loss).value(saved[-1]) == model.losses[place]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    run_on_two_ranks(__file__, folder)
    return folder


@pytest.mark.parametrize(
    ("trainer", "name"), [("huggingface", HuggingFaceWitness.name), ("lightning", "net.0.weight")]
)
def test_a_trainer_on_two_ranks(two_ranks, trainer, name):
    seen, losses = torch.load(two_ranks / f"{trainer}-0.pt")
    trial = tt.create_trial(two_ranks / trainer)
    assert trial.workers() == ["worker_0", "worker_1"]
    assert trial.steps(TRAIN) == list(seen)
    assert_recorded(two_ranks / trainer, name, seen)
    for step, (_before, gradient, _after) in seen.items():
        merged = trial.tensor(f"gradient/{name}").reduction_value(step, "l2", worker="all")
        assert merged == pytest.approx(gradient.norm().item(), rel=1e-5)
    means = [trial.tensor("loss").reduction_value(step, "mean", worker="all") for step in seen]
    assert not losses or means == pytest.approx(losses, rel=1e-4)


def train_as_one_of_two_ranks(folder):
    warnings.simplefilter("error", tt.TensortapWarning)
    warnings.filterwarnings("ignore", "tensortap.*attn_dropout")
    rank, witness = os.environ["RANK"], HuggingFaceWitness()
    callback = huggingface.TensortapCallback(folder / "huggingface", **OPTIONS)
    trainer = huggingface_trainer(folder / "out", callback, witness, ddp_backend="gloo")
    trainer.train()
    torch.save((witness.seen, logged(trainer, "loss")), folder / f"huggingface-{rank}.pt")

    model, callback = Lit(), lightning.TensortapCallback(folder / "lightning", **OPTIONS)
    fit(model, folder / "out", callback, devices=2, strategy="ddp")
    torch.save((model.seen, []), folder / f"lightning-{rank}.pt")


if __name__ == "__main__":
    train_as_one_of_two_ranks(Path(sys.argv[1]))
