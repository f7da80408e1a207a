"""What a step costs on a device where only ATen's ops can read a tensor."""

import copy

import pytest
import torch
from device_jobs import TEN_ONLY, Training, bytes_of, deep_network, doubles
from support import assert_statistics
from torch import nn

import tensortap as tt


def cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(128, 5))


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), 2)


MODELS = {
    "small mlp": (lambda: deep_network(1), (33,)),
    "mlp": (lambda: deep_network(3), (33,)),
    "cnn": (cnn, (3, 8, 8)),
    "transformer": (transformer, (6, 16)),
}


def counts_of_steps(fake, step, steps=4):
    for _ in range(10):  # The defaults save step 8, which ends as 9 begins, and then step 16.
        step()
    fake.reset()
    with fake.never_waiting():
        for _ in range(steps):
            step()
    counts = fake.counters
    return counts.ops / steps, counts.bytes_read / steps


@pytest.mark.parametrize("saves_loss", [False, True], ids=["", "saved loss"])
@pytest.mark.parametrize("batch", [2, 256])
@pytest.mark.parametrize("name", MODELS)
def test_an_ordinary_step_stays_within_its_budget(fake, run, name, batch, saves_loss):
    make, shape = MODELS[name]
    job = Training(make(), fake.device, x=torch.randn(batch, *shape))
    twin = Training(copy.deepcopy(job.model), fake.device, x=job.x)
    plain_ops, plain_bytes = counts_of_steps(fake, twin.train)
    with job.attach(run) as hook:

        def step():
            loss = job.train()
            if saves_loss:
                hook.save_scalar("loss", loss)

        ops, read = counts_of_steps(fake, step)
    parameters = list(job.model.parameters())
    assert 0 < ops - plain_ops <= 3 * len(parameters)
    # Two norms of each gradient. The rest does not grow with the model.
    assert ops - plain_ops <= 2 * len(parameters) + 4 + saves_loss
    assert 0 < read - plain_bytes <= 3 * bytes_of(*parameters)


@pytest.mark.parametrize(
    ("dtype", "is_transposed"), [(torch.float32, True), (torch.bfloat16, False)]
)
def test_a_saved_step_makes_no_copy_of_a_large_tensor(fake, run, dtype, is_transposed):
    x = torch.randn(4096, 4096).to(dtype).to(fake.device)
    x = x.T if is_transposed else x
    model = nn.Identity()
    fake.reset()
    with tt.attach(model, run), fake.never_waiting():
        model(x)
    assert fake.counters.largest_allocation <= x.nbytes / 2
    recorded = tt.create_trial(run).tensor("Identity_0/output_0")
    assert_statistics(recorded.reduction_values(0), doubles(x))


def test_unscaling_makes_no_copy_of_a_large_gradient(fake, run):
    model = nn.Linear(4096, 4096, bias=False).to(fake.device)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(fake.device.type)
    model.weight.register_post_accumulate_grad_hook(lambda _weight: fake.reset())
    options = {"include_collections": "gradients", "reduction_config": TEN_ONLY}
    with tt.attach(model, run, optimizer=optimizer, scaler=scaler, **options):
        scaler.scale(model(torch.randn(2, 4096).to(fake.device)).mean()).backward()
    assert fake.counters.largest_allocation <= model.weight.nbytes / 2
    recorded = tt.create_trial(run).tensor("gradient/weight").reduction_values(0)
    assert_statistics(recorded, doubles(model.weight.grad) / scaler.get_scale())
