"""Every private name of PyTorch's that the bridge uses, and every patch that it makes.

Each comes with a check of its behaviour, which runs once. A broken one is an error that names PyTorch's version.
"""

# ruff: noqa: F403, I001
# `checks` says what is wrong with PyTorch. `dynamo` follows, since a dispatch mode may import Dynamo less carefully.
from convdrop.torch._compat.checks import aten as aten
from convdrop.torch._compat.dynamo import *
from convdrop.torch._compat.torch_function import *
from convdrop.torch._compat.torch_dispatch import *
from convdrop.torch._compat.operators import *
from convdrop.torch._compat.autograd import *
from convdrop.torch._compat.context import *
from convdrop.torch._compat.modules import *
from convdrop.torch._compat.patches import *
