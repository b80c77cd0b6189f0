import pytest
import torch

from foredraft.engine import loading


@pytest.mark.parametrize(
    ("variable", "usable", "expected"),
    [(None, 3, 3), (None, 12, 8), ("OMP_NUM_THREADS", 3, 8), ("MKL_NUM_THREADS", 3, 8)],
)
def test_pytorchs_count_is_cut_to_the_usable_cores_unless_it_was_chosen(monkeypatch, variable, usable, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv(variable, "8")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(loading, "usable_cores", lambda: usable)
    assert loading._default_threads.__wrapped__() == expected
