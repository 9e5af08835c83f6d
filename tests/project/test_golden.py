"""The bits of this numerics version. If a hash must change, NUMERICS_VERSION must rise."""

import json

import pytest

import convdrop as cd
import golden
from convdrop import __main__, _verify

PINNED = json.loads(_verify.PINNED.read_text())


def test_the_reference_gives_the_pinned_hashes():
    assert PINNED["numerics_version"] == cd.NUMERICS_VERSION
    assert golden.reference_hashes().items() <= PINNED["sha256"].items()


def test_the_kernels_give_the_pinned_hashes(device, threads):
    assert dict(_verify.hashes(device)) == PINNED["sha256"]


def test_verify_names_a_result_that_is_off_by_one_bit(monkeypatch, capsys):
    monkeypatch.setitem(_verify.cases.FUNCTIONS, "exp", lambda x: x.exp() * (1 + 2**-52))
    with pytest.raises(SystemExit, match="did not give"):
        __main__._main(["verify", "--device", "cpu"])
    lines = capsys.readouterr().out.splitlines()[1:]
    assert len(lines) == 2 * len(cd._backend.available_isas())
    assert all(line.endswith("DIFFER: float64 exp") for line in lines)
