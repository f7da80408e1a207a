"""Incidents under the real Hugging Face Trainer and the real Lightning."""

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
import transformers
from incident_jobs import batch, gradient_norm, nan_input, regressor, wrong_targets
from torch import nn
from torch.nn import functional as F

import tensortap as tt
from tensortap.integrations import huggingface, lightning

pytestmark = pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning", "ignore:.*LeafSpec")
OPTIONS = {"on_spike": "skip", "on_nonfinite": "skip", "snapshot": True}


def batches():
    """Two micro-batches make a step, so the faults are at steps 31 and 42."""
    data = [batch() for _ in range(100)]
    wrong_targets(*data[63], rows=[5, 9])
    nan_input(*data[84])
    return data


def assert_incidents(run, model):
    trial = tt.create_trial(run)
    assert [(one.rule, one.step) for one in trial.incidents()] == [("spike", 31), ("nonfinite", 42)]
    assert all(one.isfinite().all() for one in model.parameters())
    spike, nan = (tt.replay(model, run, step) for step in (31, 42))
    assert (spike.reproduced, spike.samples, spike.micro_batch) == (True, [5, 9], 1)
    assert nan.samples == [2]
    return spike


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = regressor()

    def forward(self, x, labels):
        prediction = self.net(x)
        return {"loss": F.mse_loss(prediction, labels), "prediction": prediction}


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.rows = {}

    def on_log(self, args, state, control, logs, **_):
        self.rows.setdefault(state.global_step, dict(logs))


def test_huggingface_logs_skips_and_replays(tmp_path, run):
    rows = [{"x": x, "labels": y} for both in batches() for x, y in zip(*both, strict=True)]
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        num_train_epochs=1,
        logging_steps=5,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=True,
        disable_tqdm=True,
    )
    logger, own = Logger(), []
    callback = huggingface.TensortapCallback(run, log=lambda _, step: own.append(step), **OPTIONS)
    trainer = transformers.Trainer(
        Regression(), arguments, train_dataset=rows, callbacks=[logger, callback]
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    trainer.train()

    assert list(logger.rows) == list(range(5, 51, 5))
    assert own == list(range(50))
    for row in logger.rows.values():
        assert row["vitals/grad_norm"] == pytest.approx(row["grad_norm"], rel=1e-4)
        assert row["vitals/lr"] == row["learning_rate"]
    assert (logger.rows[35]["incidents/spike"], logger.rows[45]["incidents/nonfinite"]) == (31, 42)
    assert "incidents/spike" not in logger.rows[40]
    assert {int(one["step"]) for one in trainer.optimizer.state.values()} == {48}
    assert_incidents(run, trainer.model)
    # Accelerate has put autocast into that model's forward, and a new model lacks it.
    assert "also happens in float32" in assert_incidents(run, Regression()).message


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.norms = regressor(), []

    def training_step(self, both):
        loss = F.mse_loss(self.net(both[0]), both[1])
        self.log("loss", loss)
        return loss

    def on_before_optimizer_step(self, _optimizer):
        self.norms.append(gradient_norm(self))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


@pytest.mark.parametrize("watch", ["full", "light"])
def test_lightning_logs_skips_and_replays(tmp_path, run, watch):
    model, logger = Lit(), pl.loggers.CSVLogger(tmp_path)
    trainer = pl.Trainer(
        callbacks=[lightning.TensortapCallback(run, watch=watch, **OPTIONS)],
        logger=logger,
        accumulate_grad_batches=2,
        gradient_clip_val=1,
        log_every_n_steps=10,
        max_epochs=1,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(batches(), batch_size=None))

    table = pd.read_csv(f"{logger.log_dir}/metrics.csv").groupby("step").first()
    assert list(table["loss"].dropna().index) == [9, 19, 29, 39, 49]
    assert list(table.index) == [9, 19, 29, 31, 39, 42, 49]
    assert (table["incidents/spike"][31], table["incidents/nonfinite"][42]) == (31, 42)
    assert table["vitals/grad_norm"][39] == pytest.approx(model.norms[39], rel=1e-5)
    assert {int(one["step"]) for one in trainer.optimizers[0].state.values()} == {48}
    assert_incidents(run, model)
