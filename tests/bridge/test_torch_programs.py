"""Random programs give one result over layouts and threads. `--rounds 80` runs 20,000 of them."""

import pytest
import torch

import convdrop as cd
from cases import assert_same_bits
from torch_programs import LAYOUTS, run

PARTS = 5


@pytest.mark.parametrize("part", range(PARTS))
def test_a_program_and_two_derivatives_keep_their_bits_in_any_layout_and_on_any_threads(part, seeds):
    for seed in seeds(250)[part::PARTS]:
        runs = []
        for layout, threads in (("row-major", 1), (LAYOUTS[1 + seed % 3], 2 + seed % 2)):
            torch.set_num_threads(threads)
            cd.set_num_threads(threads)
            steps, results = run(seed, layout, strict=threads == 3)
            runs.append([each.detach().numpy() for each in results])
        for found, expected in zip(*runs, strict=True):
            assert_same_bits(found, expected, f"seed {seed}, {layout}: {steps}")
