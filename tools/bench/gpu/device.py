"""Prints, as JSON, the device that the pieces will use."""

import json

import torch

from areal_bus.system.devices import cores

if __name__ == "__main__":
    device: dict[str, object] = {"name": "cpu", "gpus": 0, "cores": cores()}
    if torch.cuda.is_available():
        first = torch.cuda.get_device_properties(0)
        device |= {
            "name": first.name,
            "gpus": torch.cuda.device_count(),
            "memory_gb": round(first.total_memory / 1e9),
            "cuda": torch.version.cuda,
        }
    print(json.dumps(device))
