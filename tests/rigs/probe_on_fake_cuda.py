"""Runs doctor's probe down its CUDA path with a CPU build of torch.

Fake tensors have a device, a shape and strides but no data, so torch checks each call and computes nothing.
"""

import json
import runpy
import sys
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

probe = runpy.run_path(sys.argv[1])
probe["ROUND_S"]["cuda"] = 0.001
gpu = SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0, total_memory=85_029_158_912, uuid="1234")
waited_for = set()
FakeTensor.pin_memory = lambda tensor: tensor
FakeTensor.copy_ = lambda *tensors, **options: torch.ops.aten.copy_(*tensors, **options)  # the method opens the device
with FakeTensorMode():
    cuda = SimpleNamespace(
        init=lambda: None,
        device_count=lambda: 2,
        get_device_properties=lambda index: gpu,
        synchronize=waited_for.add,
        can_device_access_peer=lambda device, peer: True,
    )
    for name in vars(cuda):
        assert callable(getattr(torch.cuda, name)), name
    with_cuda = SimpleNamespace(**vars(torch) | {"cuda": cuda, "version": SimpleNamespace(cuda="13.0")})
    print(json.dumps(probe["measure"](with_cuda, "cuda") | {"waited_for": sorted(waited_for)}))
