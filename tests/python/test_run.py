"""`tensortap run` records a script with no edit, and changes nothing about it."""

import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from command import COMMAND
from support import free_port

import tensortap as tt

SETUP = """
import copy, sys, torch
from torch import nn
import torch.nn.functional as F
torch.manual_seed(0)
def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
def batch():
    return torch.randn(16, 4), torch.randn(16, 1)
def show(model, loss):
    print(loss.item(), next(model.parameters()).grad.norm().item())
"""
LOOP = """
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in range(5):
    x, y = batch()
    optimizer.zero_grad()
    loss = F.mse_loss(forward(x), y)
    loss.backward()
    show(model, loss)
    optimizer.step()
"""
PLAIN = "model = forward = net()" + LOOP


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(script, name="train.py"):
    with open(name, "w") as file:
        file.write(SETUP + textwrap.dedent(script))


def execute(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def record(script, *flags, compare=False):
    """Returns the trial, the numbers that the script printed, and stderr."""
    write(script)
    result = execute(*COMMAND, "run", "-o", "run", "--save-interval", "1", *flags, "train.py")
    assert "the script goes on" not in result.stderr
    if compare:
        assert result.stdout == execute(sys.executable, "train.py").stdout
    rows = [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("= ")]
    printed = np.array(rows or [line.split() for line in result.stdout.splitlines()], float)
    return tt.create_trial("run"), printed, result.stderr


def assert_matches(trial, printed, weight="0.weight"):
    """Each step has the loss and the first gradient that the script itself has printed."""
    assert trial.steps() == list(range(len(printed)))
    losses = [float(value) for value in trial.tensor("loss").values().values()]
    np.testing.assert_allclose(losses, printed[:, 0], rtol=1e-5)
    gradient = trial.tensor(f"gradient/{weight}")
    norms = [gradient.reduction_value(step, "l2") for step in trial.steps()]
    np.testing.assert_allclose(norms, printed[:, 1], rtol=1e-4)


def test_a_plain_loop_is_recorded_from_its_first_step_and_is_unchanged():
    ending = "print(torch.rand(1).item(), 0); import os; os.chdir('/')"
    trial, printed, errors = record(PLAIN + ending, compare=True)
    assert_matches(trial, printed[:-1])
    assert trial.tensor("0_0/output_0").steps() == [0, 1, 2, 3, 4]
    assert trial.tensor("vitals/lr").value(0) == pytest.approx(0.01)
    assert "No findings" in errors
    assert errors.endswith("tensortap view run\n")


def test_a_planted_nan_is_named_even_if_warnings_are_errors():
    trial, _, errors = record(
        """
        import warnings
        class Log(nn.Module):
            def forward(self, x):
                return x.log()
        model = forward = nn.Sequential(nn.Linear(4, 8), Log(), nn.Linear(8, 1))
        torch.optim.SGD(model.parameters())  # Torch's own imports may warn.
        warnings.simplefilter("error")
    """
        + textwrap.indent(LOOP, " " * 8)
    )
    finding = trial.first_nonfinite()
    assert (finding.step, finding.layer, finding.phase) == (0, "1", "forward")
    assert errors.count("in the forward pass of 1 (call 0)") == 2  # At once, and at the end.


@pytest.mark.parametrize("form", [["train.py"], ["-m", "train"], ["python", "train.py"]])
def test_the_script_sees_what_it_sees_under_python(form, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    (tmp_path / "train.py").write_text(
        "import sitecustomize, sys\n"
        "print(__name__, __file__, sys.argv, sys.path, sitecustomize.MINE, input())\n"
        "print('torch' in sys.modules)\n"
        "sys.exit(3)"
    )
    words = ["-o", "mine", "--help", "--", "-m", "a b", "", "--overwrite"]
    plain = execute(sys.executable, *form[form[0] == "python" :], *words, status=3, input="hi")
    ours = execute(*COMMAND, "run", "-o", "run", *form, *words, status=3, input="hi")
    assert ours.stdout == plain.stdout
    assert "nothing was recorded" in ours.stderr


def test_a_script_that_fails_keeps_its_traceback_and_gets_its_findings():
    write(PLAIN.replace("optimizer.step()", "optimizer.step(); 1 / (step - 3)"))
    plain = execute(sys.executable, "train.py", status=1)
    ours = execute(*COMMAND, "run", "-o", "run", "train.py", status=1)
    assert plain.stderr in ours.stderr
    assert "tensortap view run" in ours.stderr
    assert tt.create_trial("run").steps() == [0, 1, 2, 3]


def test_a_signal_ends_the_script_as_it_would_have():
    write(PLAIN + "import os, time; os.kill(os.getpid(), 15); time.sleep(60)")
    execute(*COMMAND, "run", "-o", "run", "train.py", status=-signal.SIGTERM)
    assert tt.create_trial("run").steps()[:4] == [0, 1, 2, 3]


def test_an_averaged_copy_and_a_teacher_are_not_taken_for_the_model():
    trial, printed, _ = record("""
        teacher, model = nn.Sequential(nn.Linear(4, 1)), net()
        average = torch.optim.swa_utils.AveragedModel(model)
        everything = nn.ModuleList([teacher, model, average])
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step in range(5):
            x, _ = batch()
            target = (teacher(x) + average(x)).detach()
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), target)
            loss.backward()
            show(model, loss)
            optimizer.step()
            average.update_parameters(model)
            torch.save(copy.deepcopy(model), "model.pt")
    """)
    assert_matches(trial, printed)
    assert trial.tensor_names(collection="weights") == ["0.weight", "3.weight"]
    assert trial.check() == []


def test_a_frozen_teacher_is_no_model_even_if_the_optimizer_has_it():
    trial, printed, errors = record("""
        teacher, model = nn.Linear(4, 1).requires_grad_(False).eval(), net()
        optimizer = torch.optim.Adam(nn.ModuleList([teacher, model]).parameters(), 0.01)
        for step in range(5):
            x, _ = batch()
            target = teacher(x)
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), target)
            loss.backward()
            show(model, loss)
            optimizer.step()
    """)
    assert_matches(trial, printed)
    assert "No findings" in errors


def test_a_model_that_is_trained_later_gets_a_run_of_its_own():
    trial, printed, errors = record("""
        teacher, student = net(), net()
        optimizers = [torch.optim.Adam(one.parameters(), 0.01) for one in (teacher, student)]
        for model, optimizer in zip((teacher, student), optimizers):
            for step in range(5):
                x, y = batch()
                if model is student:
                    y = teacher.eval()(x)
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), y)
                loss.backward()
                show(model, loss)
                optimizer.step()
    """)
    assert_matches(trial, printed[:5], "teacher.0.weight")
    assert_matches(tt.create_trial("run/training-2"), printed[5:])
    assert errors.count("No findings") == 2


def test_the_scaler_is_found_and_micro_batches_make_one_step():
    trial, printed, _ = record("""
        torch.set_default_device("cpu")
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        unused = torch.amp.GradScaler("cpu", 8)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(5):
            optimizer.zero_grad()
            losses = []
            for x, y in (batch(), batch()):
                losses.append(F.mse_loss(model(x), y) / 2)
                scaler.scale(losses[-1]).backward()
            scaler.unscale_(optimizer)
            show(model, losses[0])
            scaler.step(optimizer)
            scaler.update()
    """)
    assert_matches(trial, printed)
    assert trial.tensor("loss#1").steps() == [0, 1, 2, 3, 4]
    assert not trial.has_tensor("loss#2")


def test_both_models_of_a_gan_share_their_steps():
    trial, printed, _ = record("""
        generator, critic = nn.Linear(4, 4), net()
        of_generator = torch.optim.Adam(generator.parameters(), 0.01)
        of_critic = torch.optim.Adam(critic.parameters(), 0.01)
        for step in range(5):
            real, _ = batch()
            of_critic.zero_grad()
            loss = F.softplus(-critic(real)).mean()
            loss.backward()
            fake = generator(torch.randn(16, 4))
            F.softplus(critic(fake.detach())).mean().backward()
            of_critic.step()
            of_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            show(generator, loss)
            of_generator.step()
    """)
    assert_matches(trial, printed, "generator.weight")
    assert trial.tensor("critic.0_2/output_0").steps() == [0, 1, 2, 3, 4]


def test_models_that_share_an_optimizer_are_all_recorded():
    trial, printed, _ = record("""
        encoder, decoder, scale = nn.Linear(4, 4), net(), nn.Parameter(torch.ones(1))
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), scale], 0.01)
        for step in range(5):
            x, y = batch()
            optimizer.zero_grad()
            loss = F.mse_loss(decoder(encoder(x)) * scale, y)
            loss.backward()
            show(decoder, loss)
            optimizer.step()
    """)
    assert_matches(trial, printed, "decoder.0.weight")
    assert trial.has_tensor("encoder.weight")


@pytest.mark.parametrize(
    "forward",
    [
        "lambda x: model[3](model[1](model[0](x)))",
        "torch.compile(model, backend=backend)",
        "torch.compile(lambda x: model(x) * 2, backend=backend)",
        "model; model.compile(backend=backend)",
    ],
)
def test_a_model_is_found_however_it_is_called(forward):
    script = """
model, graphs = net(), []
def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward
model[3] = type("Head", (nn.Linear,), {})(8, 1)
model.__class__ = type("Net", (nn.Sequential,), {"forward": lambda self, x: self[3](self[0](x))})
"""
    loop = LOOP.replace("for step", f"forward = {forward}\nfor step")
    check = "assert graphs" if "compile" in forward else ""
    trial, printed, _ = record(script + loop + check, compare=True)
    assert_matches(trial, printed)
    assert trial.tensor("3_0/output_0").steps() == [0, 1, 2, 3, 4]


def test_a_model_that_is_never_called_is_found_at_its_first_update():
    trial, printed, _ = record("model = nn.Linear(4, 1); forward = model.forward" + LOOP)
    assert float(trial.tensor("loss").value(4)) == pytest.approx(printed[4, 0])


def test_all_calls_of_a_closure_are_one_step():
    trial, printed, _ = record("""
        model, (x, y) = net(), batch()
        optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss
        for step in range(4):
            print(optimizer.step(closure).item())
    """)
    assert trial.steps() == [0, 1, 2, 3]
    np.testing.assert_allclose(list(trial.tensor("loss").values().values()), printed[:, 0])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_script_can_export_its_model_and_train_on():
    export = """
    if step == 2:
        scripted = torch.jit.script(model)
        torch.testing.assert_close(scripted.eval()(x), copy.deepcopy(model).eval()(x))
    """
    script = PLAIN.replace("for step", "torch.export.export(model, batch()[:1])\nfor step")
    trial, printed, _ = record(script + export.lstrip("\n"))
    assert_matches(trial, printed)
    assert trial.tensor("0_0/output_0").steps() == [0, 1, 2, 3, 4]


def test_flags_set_the_options():
    flags = ["--include-collections", "weights,updates", "--watch", "off", "--on-spike", "off"]
    trial, _, _ = record(PLAIN, *flags)
    assert set(trial.tensor_names()) == {"loss", "0.weight", "3.weight"} | {
        f"update/{layer}.{key}" for layer in "03" for key in ("weight", "bias")
    }


def test_a_mistake_is_refused_before_the_script_starts():
    record(PLAIN)
    for words, message in [
        (["-o", "run", "train.py"], "add --overwrite"),
        (["-o", "new", "trian.py"], "there is no script 'trian.py'"),
        (["-o", "new"], "name the script"),
        (["-o", "new", "--include-regex", "[", "train.py"], "bad regex"),
        (["-o", "new", "--include-collections", "wieghts", "train.py"], "'weights'"),
        (["-o", "new", "--snapshot", "--watch", "off", "train.py"], "needs the watch"),
        (["-o", "train.py/new", "train.py"], "Not a directory"),
    ]:
        result = execute(*COMMAND, "run", *words, status=2)
        assert message in result.stderr
        assert result.stdout == ""
    write("", "idle.py")
    result = execute(*COMMAND, "run", "-o", "run", "--overwrite", "idle.py")
    assert "nothing was recorded" in result.stderr
    assert "No findings" not in result.stderr


def test_a_script_goes_on_if_it_cannot_be_recorded():
    write("import os; os.rmdir('run'); open('run', 'w').close()\n" + PLAIN)
    result = execute(*COMMAND, "run", "-o", "run", "train.py")
    assert len(result.stdout.splitlines()) == 5
    assert "the script goes on" in result.stderr


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.mark.parametrize("is_torchrun_outside", [True, False])
def test_each_rank_of_torchrun_records_itself(is_torchrun_outside):
    write(
        """
torch.distributed.init_process_group("gloo")
model = net()
forward = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(torch.distributed.get_rank())
sys.stdout = open(f"rank-{torch.distributed.get_rank()}.txt", "w", buffering=1)
"""
        + LOOP
        + "torch.distributed.barrier(); torch.distributed.destroy_process_group()"
    )
    ours = ["-m", "tensortap", "run", "-o", "run", "--save-interval", "1"]
    torchrun = [*TORCHRUN, f"--master-port={free_port()}"]
    words = [*torchrun, *ours] if is_torchrun_outside else [*ours, *torchrun]
    result = execute(
        sys.executable, *words, "train.py", env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    )
    assert result.stderr.count("No findings") == 1
    trial = tt.create_trial("run")
    for rank in range(2):
        losses = list(trial.tensor("loss").values(worker=f"worker_{rank}").values())
        np.testing.assert_allclose(losses, np.loadtxt(f"rank-{rank}.txt")[:, 0], rtol=1e-6)


def test_the_trainer_of_hugging_face_on_a_pretrained_model():
    trial, printed, errors = record(
        """
        from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
        from transformers import TrainerCallback
        name = "distilbert/distilgpt2"
        model = AutoModelForCausalLM.from_pretrained(name)
        ids = AutoTokenizer.from_pretrained(name)(open(copy.__file__).read()[:1500])["input_ids"]
        data = [dict.fromkeys(["input_ids", "labels"], ids[i : i + 16]) for i in range(0, 320, 16)]
        class Show(TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, **kwargs):
                print("=", model.transformer.ln_f.weight.grad.norm().item())
        arguments = TrainingArguments(
            "out", max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            max_grad_norm=0, eval_strategy="steps", eval_steps=2, save_strategy="no", report_to=[],
            disable_tqdm=True, use_cpu=True,
        )
        Trainer(model, arguments, None, data, data[:2], callbacks=[Show()]).train()
    """
    )
    gradient = trial.tensor("gradient/transformer.ln_f.weight")
    norms = [gradient.reduction_value(step, "l2") for step in trial.steps()]
    np.testing.assert_allclose(norms, printed[:, 0], rtol=1e-4)
    assert trial.steps("eval")
    assert "No findings" in errors


def test_lightning():
    trial, printed, errors = record(
        """
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net()
            def training_step(self, data):
                self.loss = F.mse_loss(self.net(data[0]), data[1])
                return self.loss
            def validation_step(self, data):
                return F.mse_loss(self.net(data[0]), data[1])
            def on_before_optimizer_step(self, optimizer):
                show(self, self.loss)
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.01)
        loader = torch.utils.data.DataLoader([batch() for _ in range(3)], batch_size=None)
        lightning.Trainer(
            max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False,
            enable_model_summary=False, accelerator="cpu",
        ).fit(Task(), loader, loader)
    """,
        compare=True,
    )
    assert_matches(trial, printed, "net.0.weight")
    assert len(trial.steps("eval")) == 6
    assert "No findings" in errors


def test_accelerate():
    trial, printed, errors = record(
        """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
        model = net()
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
        for micro_batch in range(8):
            with accelerator.accumulate(model):
                x, y = batch()
                loss = F.mse_loss(model(x), y)
                accelerator.backward(loss)
                first = first if micro_batch % 2 else loss / 2
                if accelerator.sync_gradients:
                    show(model, first)
                optimizer.step()
                optimizer.zero_grad()
    """,
        compare=True,
    )
    assert_matches(trial, printed)
    assert "No findings" in errors
