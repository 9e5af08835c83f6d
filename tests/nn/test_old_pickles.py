"""What the first release pickled still loads, and gives the bits that it gave then."""

import pickle
from pathlib import Path

import pytest

import surface
from pickled_objects import outcome

# It holds only bytes and text, so that one pickle that fails does not hide the others.
RELEASED = pickle.loads((Path(__file__).parents[1] / "fixtures/release_0_1_0/objects.pickle").read_bytes())


@pytest.mark.parametrize("name", RELEASED["objects"])
def test_a_pickled_object_does_what_it_did(name):
    pickled, expected = RELEASED["objects"][name]
    assert outcome(pickle.loads(pickled)) == expected


def test_a_pickled_function_or_class_is_found_under_its_old_path():
    """A pickle names the private module that defines it. So one that moves must leave its name behind."""
    loaded, present = pickle.loads(RELEASED["public"]), dict(surface.everything())
    assert {"convdrop.nn.functional.relu", "convdrop.nn.Conv2d", "convdrop.torch.convert"} <= set(loaded)
    assert [name for name, value in loaded.items() if value != present[name]] == []
