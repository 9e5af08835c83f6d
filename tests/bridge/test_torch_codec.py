"""CompressAI's autoregressive codec decodes on one machine what another has encoded. Both play their parts here."""

from importlib.util import find_spec

import pytest

from cases import python
from convdrop._native import runtime

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("compressai") is None, reason="needs CompressAI")]

PROGRAM = """
import hashlib, pickle, sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
import convdrop.torch

# CompressAI imports these for its datasets and point clouds.
for name in "torchvision", "torchvision.transforms", "torch_geometric", "torch_geometric.transforms", "pandas":
    sys.modules[name] = MagicMock(BaseTransform=object)
for name in "torch_geometric.data", "torch_geometric.data.datapipes":
    sys.modules[name] = MagicMock()
from compressai.zoo import mbt2018

action, folder = sys.argv[1], Path(sys.argv[2])
torch.manual_seed(0)
model = mbt2018(1).eval()
if action == "compress":
    with torch.no_grad():
        # Untrained, its latents would all round to 0, and its scales would all take one table.
        model.g_a[-1].weight *= 100
        model.entropy_parameters[-1].weight *= 30
    model.update()
    torch.save(model.state_dict(), folder / "weights")
model.load_state_dict(torch.load(folder / "weights"))
convdrop.torch.convert(model, strict=True)
with torch.no_grad():
    if action == "compress":
        (folder / "stream").write_bytes(pickle.dumps(model.compress(torch.rand(1, 3, 128, 192))))
    stream = pickle.loads((folder / "stream").read_bytes())
    image = model.decompress(stream["strings"], stream["shape"])["x_hat"]
assert image.isfinite().all() and image.std() > 0.01 and len(stream["strings"][0][0]) > 1000
print(hashlib.sha256(image.contiguous().numpy()).hexdigest())
"""


def test_mbt2018_decodes_to_the_same_image_on_the_plainest_kernels(tmp_path):
    encoder = python("-c", PROGRAM, "compress", tmp_path, CONVDROP_ISA=runtime.available_isas()[0])
    assert encoder.returncode == 0, encoder.stderr
    decoder = python("-c", PROGRAM, "decompress", tmp_path, CONVDROP_ISA="scalar", ATEN_CPU_CAPABILITY="default")
    assert decoder.returncode == 0, decoder.stderr
    assert decoder.stdout == encoder.stdout
