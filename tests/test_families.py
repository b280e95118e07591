"""Every causal architecture is exact on the fast path, exact on a fallback that it names, or refused."""

from pathlib import Path

import families
import pytest
import sweep

import tiny

MANUAL = Path(__file__).parents[1] / "docs" / "models.md"
REFUSED = {*families.UNBUILDABLE, "gemma4_unified_assistant", "reformer"}
# Each shows a kind of fallback: keys chosen by an indexer, a `generate` with other positions, and no causal mask.
QUICK = ("deepseek_v32", "roberta", "xlm", "reformer")


@pytest.mark.parametrize("name", tiny.quick(families.NAMES, *QUICK))
def test_an_architecture_is_exact_or_refused(name, tmp_path):
    outcome = sweep.check(name, tmp_path)
    assert (outcome.training == "refused") == (name in REFUSED), outcome.notices
    for title in (title for title, common in sweep.COMMON.items() if common == name):
        assert sweep.table_row(title, outcome) in MANUAL.read_text(encoding="utf-8"), "Run tests/sweep.py."
