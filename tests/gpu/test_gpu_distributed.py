"""DDP and FSDP2 on one rank. tests/python/test_ranks.py has two ranks, on the CPU."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from device_jobs import TEN_ONLY, DeviceHooks, Training, doubles, network
from faults import NAN, nan_in_backward
from support import EVERY_STEP, reference
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import tensortap as tt


def ddp(model, device):
    model = nn.parallel.DistributedDataParallel(model)
    if device.type != "cuda":  # The fake group's all-reduce gives no result.
        model.register_comm_hook(None, noop_hook)
    return model


def fsdp(model, device):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (1,))
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def fake_group(common, _options):
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(0, common.group_size)


@pytest.fixture(scope="module")
def _one_rank(_opened, tmp_path_factory):
    backend = "nccl" if _opened.is_real else "mock"
    if not _opened.is_real:
        devices = [_opened.device.type, "cpu"]
        dist.Backend.register_backend(backend, fake_group, extended_api=True, devices=devices)
    torch.accelerator.set_device_index(_opened.device.index)
    store = dist.FileStore(str(tmp_path_factory.mktemp("ranks") / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")  # The machine may have no network.
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        yield
        dist.destroy_process_group()


pytestmark = [
    pytest.mark.usefixtures("_one_rank"),
    pytest.mark.parametrize("watch", ["light", "full"]),
    pytest.mark.parametrize("wrap", [ddp, fsdp]),
]


def wrapped_job(model, device, wrap, x=None):
    job = Training(model, device, x=x)
    job.model = wrap(job.model, device)
    job.optimizer = torch.optim.SGD(job.model.parameters(), 0.01, momentum=0.9)
    return job


def test_one_rank_records_what_a_plain_model_computes(gpu, run, wrap, watch):
    twin = Training(network(), gpu.device)
    job = wrapped_job(copy.deepcopy(twin.model), gpu.device, wrap, twin.x)
    plain = DeviceHooks(twin.model)
    twin.train(3)
    with (
        warnings.catch_warnings(record=True) as caught,
        job.attach(run, save_config=EVERY_STEP, reduction_config=TEN_ONLY, watch=watch),
    ):
        job.train(3)
    assert not [one for one in caught if "AccumulateGrad" in str(one.message)]
    trial = tt.create_trial(run)
    for name, tensor in plain.seen.items():
        recorded = trial.tensor(name).reduction_values(2)
        # The wrappers move the parameters, and cuBLAS may round differently at another alignment.
        for statistic, expected in reference(doubles(tensor)).items():
            assert recorded[statistic] == pytest.approx(expected, rel=1e-3, abs=1e-6), name


@pytest.mark.parametrize("phase", ["input", "backward"])
def test_a_fault_is_found(gpu, run, wrap, watch, phase):
    model, findings = network(), []
    job = wrapped_job(model, gpu.device, wrap)
    with job.attach(run, on_nonfinite=findings.append, watch=watch):
        job.train(3)
        if phase == "input":
            job.x.fill_(NAN)
        else:
            model[2].forward = nan_in_backward
        job.train(2)
    assert [(one.step, one.phase) for one in findings] == [(3, phase)]
