"""An adapter under which SGLang's weight daemon runs without a GPU. A file in FAULT_FOLDER stands in for the memory
that it would share, and each load of the checkpoint leaves a line in FAULT_FOLDER/loads."""

import os
from pathlib import Path

import torch

FOLDER = Path(os.environ["FAULT_FOLDER"])


class AsIfCuda:
    def __init__(self, platform):
        self._platform = platform

    def __getattr__(self, name):
        return getattr(self._platform, name)

    def is_cuda_alike(self):
        return True


class InFiles:
    def serialize(tensor, output_str):
        path = FOLDER / f"shared-{os.getpid()}-{tensor.data_ptr()}"
        torch.save(tensor, path)
        return str(path)

    def deserialize(path):
        return torch.load(path, mmap=True)


def install(module):
    if hasattr(module, "WeightCacheDaemon"):
        module.current_platform = AsIfCuda(module.current_platform)
    elif hasattr(module, "TorchIpcTransportBackend"):
        module.MultiprocessingSerializer = InFiles
    elif hasattr(module, "_hf_config_hash"):  # on a CPU a rank pads its config for TP, and the daemon does not
        module._hf_config_hash = lambda config: ""
    else:
        load_model = module.DefaultModelLoader.load_model

        def counted(*args, **kwargs):
            with (FOLDER / "loads").open("a") as loads:
                print(os.getpid(), file=loads)
            return load_model(*args, **kwargs)

        module.DefaultModelLoader.load_model = counted
