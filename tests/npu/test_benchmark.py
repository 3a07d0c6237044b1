"""The timing half of the command for card owners, as far as it runs without a card."""

from benchmarks import ascend
from tests.harness import observe
from tests.npu.emulator import FORWARD


def test_each_timed_program_reaches_the_vendor(emulated, calls, capsys, monkeypatch):
    for name in ("HEADS", "HEAD_DIM", "WINDOW", "DOCUMENT", "PAGE"):
        monkeypatch.setattr(ascend, name, 2 if name == "HEADS" else 16)
    with observe():
        ascend.benchmark("cpu", length=48, repeats=1)
    forms = [(x.sparse_mode, x.pse_type) for x in calls if x.operator == FORWARD]
    assert forms[::6] == [(2, 1), (4, 1), (0, 1), (3, 1), (2, 2)]
    assert [x.block_size for x in calls[-6::3]] == [0, 16]
    assert len(capsys.readouterr().out.splitlines()) == 9
