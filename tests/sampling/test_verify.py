from hypothesis import given
from hypothesis import strategies as st

from foredraft.batch import CONTEXT, Draft
from foredraft.sampling.verify import accepted_path
from tests.support.strategies import tree_parents


def test_a_chain_stops_at_its_first_wrong_token():
    assert accepted_path(Draft.chain([5, 6, 7, 8]), [5, 6, 0, 8, 9]) == [0, 1, 2]
    assert accepted_path(Draft.chain([5, 6]), [5, 6, 7]) == [0, 1, 2]
    assert accepted_path(Draft(), [3]) == [0]


@given(tree_parents(min_size=0), st.data())
def test_the_path_follows_the_targets_choices_as_far_as_the_tree_goes(parents, data):
    bits = st.lists(st.integers(0, 1), min_size=len(parents) + 1, max_size=len(parents) + 1)
    tokens, choices = data.draw(bits)[1:], data.draw(bits)

    def walk(node):
        children = [i for i, parent in enumerate(parents) if parent == node and tokens[i] == choices[node + 1]]
        return [node + 1, *(walk(children[0]) if children else [])]

    assert accepted_path(Draft(tokens, parents), choices) == walk(CONTEXT)
