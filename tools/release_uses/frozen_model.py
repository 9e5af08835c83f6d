"""Freezes a native model, and prints the hash of its result."""

import hashlib

import convdrop as cd
from convdrop import nn

cd.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 3, stride=2)).eval()
images = cd.randn(2, 3, 40, 40)
frozen, expected = cd.freeze(lambda x: model(x)), model(images)
# The frozen function has weights of its own. Copying it rests on `deepcopy`, which differs between Pythons.
model[0].weight.data.zero_()
result = frozen(images)
assert cd.equal(result, expected)
print("frozen model:", hashlib.sha256(result.numpy().tobytes()).hexdigest())
