"""Finds where our operators would wait for a card, though all tensors here are on the CPU.

What an operator is given counts as on the card, and so does whatever is computed from that. Only
a tensor with no dimension counts as on the host, where PyTorch allows one beside a card's tensors.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from compile_attn.lowerings import npu
from tests.npu import emulator

READS = {"item", "tolist", "numpy", "equal", "__bool__", "__int__", "__float__", "__index__"}
READS |= {"nonzero", "unique", "bincount", "masked_select"}  # The host needs the result's size.


def tensors_in(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.found = []
        self.is_on_card = WeakIdKeyDictionary()  # A tensor from a factory is not in it.
        self.is_idle = False  # Nothing was launched since the last wait.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name, places = function.__name__, {self.is_on_card.get(x) for x in tensors_in(args)}
        if name == "cpu" or (True in places and reads(name, args)):
            self.wait(name)
            places = {False}
        elif name == "to" and places == {False} and isinstance(args[-1], torch.device):
            if not self.is_idle:  # A copy from the host's memory waits too.
                self.wait(name)
            places = {True}
        elif True in places and tensors_in(result):
            self.is_idle = False
        for x in tensors_in(result) if places - {None} else ():
            self.is_on_card[x] = True in places
        return result

    def wait(self, name):
        emulator.demand(not emulator.card.is_capturing, f"no wait during a capture, as in {name}")
        self.found.append(name)
        self.is_idle = True

    def watching(self, function):
        def watched(call, *others):
            self.is_idle = False
            for x in tensors_in([call.listed(), call.result, others]):
                self.is_on_card[x] = x.dim() > 0
            with self:
                return function(call, *others)

        return watched


def reads(name, args):
    if name == "repeat_interleave":
        return isinstance(args[-1], torch.Tensor)
    if name in ("__getitem__", "__setitem__"):
        return any(x.dtype == torch.bool for x in tensors_in(args[1]))
    return name in READS


@contextmanager
def counting_waits():
    """Yields a list that receives the name of each function that waits."""
    waits = Waits()
    watched = {name: waits.watching(getattr(npu, name)) for name in ("forward", "backward")}
    with mock.patch.multiple(npu, **watched):
        yield waits.found
