"""A script that loads a dataset with LeRobot itself, and pickles what that gives.

Its arguments are the dataset's folder, the `delta_timestamps` as JSON, and the file to write.
"""

import json
import pickle
import sys
import types
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import numpy as np
import torch


def to_tensor(image):
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


# The wheels of torchvision need CUDA's PyTorch, and this is all that LeRobot's reader uses of it.
sys.modules["torchvision"] = module_from_spec(ModuleSpec("torchvision", None))
sys.modules["torchvision"].transforms = types.SimpleNamespace(ToTensor=lambda: to_tensor)

from lerobot.datasets.lerobot_dataset import LeRobotDataset  # noqa: E402
from lerobot.datasets.utils import dataset_to_policy_features  # noqa: E402


def items(**options):
    dataset = LeRobotDataset("local/export", folder, video_backend="torchcodec", **options)
    batch = next(iter(torch.utils.data.DataLoader(dataset, batch_size=len(dataset))))
    return dataset, {name: np.asarray(values) for name, values in batch.items()}


folder, deltas, target = sys.argv[1:]
dataset, frames = items()
inputs = dataset_to_policy_features(dataset.features)
loaded = {
    "frames": frames,
    "windows": items(delta_timestamps=json.loads(deltas), episodes=[1])[1],
    "stats": dataset.meta.stats,
    "names": dataset.meta.names,
    "policy": {name: (feature.type.name, feature.shape) for name, feature in inputs.items()},
}
Path(target).write_bytes(pickle.dumps(loaded))
