"""The timing half of the command for card owners, as far as it runs without a card."""

from benchmarks import ascend
from tests.harness import observe


def test_each_timed_program_reaches_the_vendor(emulated, calls, capsys, monkeypatch):
    monkeypatch.setattr(ascend, "HEADS", 2)
    monkeypatch.setattr(ascend, "WIDTH", 16)
    with observe():
        ascend.benchmark("cpu", length=600, repeats=1)
    forms = [(x.sparse_mode, x.pse_type) for x in calls if x.operator == "npu_fusion_attention_v2"]
    assert forms[::3] == [(2, 1), (4, 1), (0, 1), (2, 2)]
    assert calls[-1].operator == "npu_fused_infer_attention_score"
    assert len(capsys.readouterr().out.splitlines()) == 7
