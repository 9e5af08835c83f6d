"""Rates and Adam's corrections come from libm. The float32 that reaches the weights does not depend on which."""

import numpy as np

from cases import python

PROGRAM = """
import sys, numpy as np, torch
from torch.optim import lr_scheduler as schedules

STEPS, numbers = 10_000, []
for make in (
    lambda optimizer: schedules.CosineAnnealingLR(optimizer, STEPS),
    lambda optimizer: schedules.CosineAnnealingWarmRestarts(optimizer, 700, 2),
    lambda optimizer: schedules.OneCycleLR(optimizer, 0.01, STEPS + 1),
    lambda optimizer: schedules.PolynomialLR(optimizer, STEPS, 0.9),
    lambda optimizer: schedules.LambdaLR(optimizer, lambda step: (step + 1) ** -0.5),
):
    optimizer = torch.optim.Adam([torch.zeros(1)], 3e-4)
    schedule = make(optimizer)
    optimizer.step()
    for step in range(1, STEPS):
        numbers += [schedule.get_last_lr()[0] / (1 - 0.9**step), (1 - 0.999**step) ** 0.5]
        schedule.step()
np.save(sys.argv[1], numbers)
"""


def test_they_round_to_one_float32_with_and_without_libms_fused_multiply_adds(tmp_path):
    for name, tunables in (("new", ""), ("old", "glibc.cpu.hwcaps=-FMA,-AVX2_Usable,-FMA_Usable")):
        result = python("-c", PROGRAM, tmp_path / name, GLIBC_TUNABLES=tunables)
        assert result.returncode == 0, result.stderr
    new, old = np.load(tmp_path / "new.npy"), np.load(tmp_path / "old.npy")
    print(f"\n{(new != old).sum()} of {new.size} differ in float64")
    np.testing.assert_array_equal(new.astype(np.float32), old.astype(np.float32))
