from hypothesis import strategies as st

EDGES = [0, 1, -1, 2, 3, 7, 0.5, 1e-320, 1e300, 2**20, 2**31, 10**9, 2**63, 10**400, "", "0", "\n", "\ud800"]


def json_values(words):
    """All that Python reads as JSON, NaN included, with `words` as likely keys and strings."""
    strings = st.sampled_from(sorted(words)) | st.text(max_size=4)
    scalars = st.none() | st.booleans() | st.sampled_from(EDGES) | st.integers() | st.floats() | strings
    return scalars | st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3), max_leaves=6
    )
