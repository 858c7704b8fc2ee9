import json

import numpy as np
import pytest

import vpsde_jax as vp


@pytest.mark.parametrize("verdict", ["pass", "fail", "inconclusive"])
def test_only_a_pass_is_true_and_any_other_shows_itself(verdict, capsys):
    report = vp.Report(verdict, "Why.", [{"z": np.nan}], {"paths": 3})
    assert bool(report) == (verdict == "pass") == report.to_dict()["passed"]
    assert ("Why." in capsys.readouterr().err) == (verdict != "pass")
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["rows"] == [{"z": None}]
    if verdict != "pass":
        with pytest.raises(AssertionError, match=f"(?s){verdict.upper()}: Why.*Run: paths=3"):
            report.assert_passed()


def test_a_long_table_is_thinned_and_keeps_both_kinds_of_row():
    rows = [{"quantity": quantity} for quantity in ("mean", "variance")] * 24
    text = repr(vp.Report("pass", "", rows, {}, notes=("A note.",)))
    assert (text.count("mean"), text.count("variance")) == (8, 8)
    assert "16 of 48 rows" in text and "A note." in text
