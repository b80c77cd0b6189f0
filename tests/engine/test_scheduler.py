import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.batch import PAGE_SIZE
from foredraft.engine.scheduler import Scheduler
from foredraft.request import Request


def request(id, prompt_length, max_tokens, speculate=True):
    return Request(id, [0] * prompt_length, prompt_length, prompt_length + max_tokens, speculate)


def advance(work, num_accepted=0):
    work.request.num_cached += work.num_tokens + num_accepted
    if work.request.num_cached >= len(work.request.tokens):
        work.request.tokens += [0] * (1 + num_accepted)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 70), st.integers(1, 50), st.booleans()), min_size=1, max_size=10),
    st.integers(4, 12),
    st.integers(1, 6),
    st.integers(0, 7),
    st.integers(1, 40),
    st.randoms(use_true_random=True),
)
def test_every_request_finishes_within_every_limit(sizes, num_pages, max_num_seqs, draft_tokens, spare_rows, random):
    scheduler = Scheduler(num_pages, max_num_seqs, draft_tokens + spare_rows, draft_tokens)
    arriving, live, started = [request(id, *size) for id, size in enumerate(sizes)], [], []
    while arriving or live:
        while arriving and (not live or random.random() < 0.3):
            live.append(arriving.pop(0))
            scheduler.add(live[-1])
        scheduled = scheduler.schedule()
        held = [page for each in live for page in each.pages]
        assert 0 < sum(work.num_rows for work in scheduled) <= draft_tokens + spare_rows
        assert len({work.request for work in scheduled}) == len(scheduled)
        assert sum(bool(each.pages) for each in live) <= max_num_seqs
        assert len(set(held)) == len(held) == scheduler.pool.num_used
        for work in scheduled:
            each = work.request
            started += [each.id] * (each.num_cached == 0)
            assert 0 < work.num_tokens <= len(each.tokens) - each.num_cached
            assert each.num_cached + work.num_rows <= len(each.pages) * PAGE_SIZE
            whole_draft = min(draft_tokens, each.max_length - len(each.tokens) - 1)
            assert work.max_draft_tokens == (whole_draft if each.decoding and each.speculate else 0)
            advance(work, random.randint(0, work.max_draft_tokens))
        for each in list(live):
            if len(each.tokens) == each.max_length or random.random() < 0.01:
                scheduler.remove(each)
                live.remove(each)
    assert started == sorted(started)
    assert scheduler.idle
    assert scheduler.pool.num_used == 0


def test_a_long_prompt_is_read_in_chunks_beside_running_requests():
    scheduler = Scheduler(num_pages=9, max_num_seqs=2, max_rows=16, draft_tokens=3)
    scheduler.add(request(0, 2, 50))
    scheduler.add(request(1, 30, 50))
    passes = []
    for _ in range(4):
        scheduled = scheduler.schedule()
        passes.append([(work.num_tokens, work.max_draft_tokens) for work in scheduled])
        for work in scheduled:
            advance(work)
    assert passes == [[(2, 0), (14, 0)], [(1, 3), (12, 0)], [(1, 3), (4, 0)], [(1, 3), (1, 3)]]


def test_a_request_that_could_never_run_is_refused():
    with pytest.raises(ValueError, match="outgrow"):
        Scheduler(1, 1, 8, 0).add(request(0, 30, 3))
