from hypothesis import given, settings
from hypothesis import strategies as st

from opstage.device.batching.grouping import CROWD, TOKEN_BUDGET, Backlog, Entry


def backlog_of(lengths, max_size=32, padded=True, kind=Entry):
    backlog = Backlog(max_size, padded)
    for length in lengths:
        backlog.add(kind("key", 1, length))
    return backlog


def lengths(batch):
    return [entry.length for entry in batch]


def test_a_batch_is_the_oldest_with_those_of_about_its_length():
    backlog = backlog_of([10, 200, 8, 30, 11, 10, 2])
    assert [lengths(backlog.take(1)) for _ in range(3)] == [[10, 10, 8, 2, 11], [200], [30]]


def test_padding_is_weighed_against_the_run_that_it_saves():
    assert lengths(backlog_of([10, 14, 14]).take(1)) == [10, 14, 14]
    assert lengths(backlog_of([10] * 8 + [14, 14]).take(1)) == [10] * 8
    assert lengths(backlog_of([13] + [10] * 8 + [16] * 8).take(1)) == [13] + [16] * 8


def test_however_fast_the_model_a_short_request_is_not_padded_to_a_long_one():
    backlog = backlog_of([5, 200, 7])
    backlog.observe(10**6, seconds=1e-4)
    assert lengths(backlog.take(1)) == [5, 7]


def test_a_batch_that_could_still_grow_is_held_back_on_request():
    backlog = backlog_of([5] * 7, max_size=4)
    assert [len(backlog.take(1, full_only)) for full_only in (True, True, False)] == [4, 0, 3]


def test_a_batch_that_could_grow_is_formed_ahead_of_a_slot_only_in_a_crowd():
    backlog = backlog_of([5, 5] + [100] * (CROWD - 1))
    assert not backlog.take(0)
    backlog.add(Entry("key", 1, 100))
    assert lengths(backlog.take(0)) == [5, 5]


def test_the_token_budget_grows_only_for_a_model_that_is_fast():
    backlog = backlog_of([TOKEN_BUDGET // 2] * 100)
    backlog.observe(TOKEN_BUDGET, seconds=1)
    assert len(backlog.take(1)) == 2
    backlog.observe(TOKEN_BUDGET, seconds=1e-4)
    assert len(backlog.take(1)) == 32


def test_slow_work_is_spread_over_idle_slots_and_quick_work_is_not():
    for seconds, sizes in (0.02, [2, 2, 2, 2]), (1e-5, [8]):
        backlog = backlog_of([1] * 8, padded=False)
        backlog.observe(1, seconds)
        assert [len(backlog.take(slots)) for slots in (4, 3, 2, 1) if backlog] == sizes


def test_forming_a_batch_does_not_walk_a_long_queue():
    touched = set()

    class Watched(Entry):
        def __getattribute__(self, name):
            touched.add(id(self))
            return super().__getattribute__(name)

    backlog = backlog_of([1 + n % 50 for n in range(10_000)], kind=Watched)
    touched.clear()
    assert len(backlog.take(1)) == 32
    assert len(touched) < 64


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.integers(1, 20), st.integers(1, 99)))
)
def test_every_row_is_taken_once_and_within_the_limits(specs):
    backlog, taken = Backlog(8, True), {Entry(*spec): [] for spec in specs}
    for entry in taken:
        backlog.add(entry)
    while backlog:
        batch = backlog.take(1)
        [key] = {entry.key for entry in batch}
        rows = sum(map(len, batch.values()))
        assert len(batch) == 1 if key is None else rows <= 8
        assert len(batch) == 1 or rows * max(lengths(batch)) <= TOKEN_BUDGET
        for entry, part in batch.items():
            taken[entry] += part
    assert all(rows == list(range(entry.rows)) for entry, rows in taken.items())
