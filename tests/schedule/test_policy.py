"""The scheduler's policy, compiled alone and driven by a simulated clock, in milliseconds."""

import random
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

CORE = Path(__file__).parents[2] / "native" / "src"
NEVER = 2**63 - 1
HIGH, NORMAL, LOW = range(3)
SINGLE, EQUAL, PADDED = range(3)
START = 1000
"""Before this, a test lets the policy learn what its models cost."""


class Model(NamedTuple):
    fixed: float
    per_token: float = 0
    most_runs: int = 1000
    most_rows: int = 1
    joining: int = SINGLE


class Call(NamedTuple):
    at: float
    model: int = 0
    priority: int = NORMAL
    rows: int = 1
    length: int = 1
    key: int = 1
    deadline: float | None = None
    leaves: float | None = None


class Run(NamedTuple):
    start: float
    end: float
    threads: int
    first_row: int
    rows: int
    length: int
    calls: list[int]


class Story(NamedTuple):
    runs: list[Run]
    left: dict[int, str]

    @property
    def order(self):
        return [call for run in self.runs for call in run.calls]

    @property
    def starts(self):
        return {call: run.start for run in reversed(self.runs) for call in run.calls}

    @property
    def ends(self):
        return {call: run.end for run in self.runs for call in run.calls}


def ns(time):
    return NEVER if time is None else round(time * 1e6)


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    program = tmp_path_factory.mktemp("policy") / "simulation"
    sources = [Path(__file__).with_name("simulation.cpp"), *CORE.glob("schedule/policy.cpp")]
    flags = "-std=c++20", "-D_GLIBCXX_ASSERTIONS", f"-I{CORE}", "-o", program
    subprocess.run(["c++", *flags, *sources, CORE / "schedule/grouping.cpp"], check=True)

    def play(threads, models, calls, learn=()):
        """The runs of `calls`, by their indices, after those of `learn`."""
        every = [c._replace(at=START / len(learn) * n - START) for n, c in enumerate(learn)] + calls
        assert [c.at for c in every] == sorted(c.at for c in every)
        lines = [(threads, len(models), len(every))]
        lines += [(ns(m.fixed), ns(m.per_token), *m[2:]) for m in models]
        for call in every:
            at, deadline, leaves = (t if t is None else t + START for t in (call.at, *call[6:]))
            lines.append((ns(at), *call[1:6], ns(deadline), ns(leaves)))
        text = "\n".join(" ".join(map(str, line)) for line in lines)
        story = Story([], {})
        for line in subprocess.check_output(
            program, input=text, text=True, timeout=60
        ).splitlines():
            kind, *words = line.split()
            numbers = [int(word) for word in words]
            if kind != "run":
                story.left[numbers[1] - len(learn)] = kind
            elif numbers[6] >= len(learn):
                times = [round(time / 1e6 - START, 6) for time in numbers[:2]]
                story.runs.append(Run(*times, *numbers[2:6], [n - len(learn) for n in numbers[6:]]))
        return story

    return play


def timed(at, seconds, **more):
    return Call(at, deadline=at + seconds, leaves=at + seconds, **more)


def most_at_once(runs):
    steps = sorted([(run.start, 1) for run in runs] + [(run.end, -1) for run in runs])
    return max(sum(step for _, step in steps[: n + 1]) for n in range(len(steps)))


def test_equal_requests_run_in_order_and_up_to_threads_at_once(play):
    story = play(3, [Model(10)], [Call(n / 100) for n in range(20)], [Call(0)])
    assert (story.order, most_at_once(story.runs)) == ([*range(20)], 3)


def test_max_concurrency_caps_a_model_and_leaves_its_slots_to_others(play):
    calls = [Call(0)] * 5 + [Call(1, model=1)]
    story = play(4, [Model(10, most_runs=2), Model(10)], calls)
    assert story.starts == {0: 0, 1: 0, 2: 10, 3: 10, 4: 20, 5: 1}


def test_a_lone_run_has_every_thread_but_not_just_after_runs_have_overlapped(play):
    calls = [Call(0), Call(100), Call(100), Call(111), Call(200)]
    story = play(4, [Model(10)], calls, [Call(0)])
    assert [run.threads for run in story.runs] == [4, 1, 1, 1, 4]


def test_a_long_run_keeps_every_thread_beside_brief_ones(play):
    calls = [Call(0, model=1), Call(0.1), Call(50, model=1), Call(101)]
    story = play(2, [Model(100), Model(0.2)], calls, [Call(0), Call(0, model=1)])
    assert [run.threads for run in story.runs] == [2, 2, 1, 2]


def test_a_high_request_has_every_thread_beside_low_ones(play):
    story = play(2, [Model(10)], [Call(0, priority=LOW)] * 9 + [Call(15, priority=HIGH)], [Call(0)])
    assert [run.threads for run in story.runs if run.calls == [9]] == [2]


@pytest.mark.parametrize("known", [True, False])
def test_a_short_request_starts_beside_long_runs(play, known):
    calls = [Call(0)] * 6 + [Call(20 + 32 * n, model=1) for n in range(10)]
    story = play(2, [Model(400), Model(0.2)], calls, [Call(0), Call(0, model=1)] * known)
    assert [story.starts[6 + n] for n in range(10)] == [20 + 32 * n for n in range(10)]
    assert [story.starts[n] for n in range(6)] == [0, 0, 400, 400, 800, 800]


def test_a_run_that_turns_out_to_be_long_is_passed_then(play):
    story = play(1, [Model(500), Model(0.2)], [Call(0), Call(1, model=1)], [Call(0, model=1)])
    assert story.starts[1] == 5


def test_a_query_passes_its_own_models_passages_but_no_equal(play):
    model, passage, query = Model(1, 0.25), Call(0, length=200), Call(5, length=10)
    story = play(2, [model], [passage] * 64 + [query, passage._replace(at=5)], [passage, query])
    assert (story.starts[64], story.order[-1]) == (5, 65)


def test_with_one_run_at_a_time_small_and_large_requests_share_the_time(play):
    large, small = Call(0, length=100), Call(1, length=5)
    story = play(1, [Model(0, 1, most_runs=1)], [large] * 5 + [small] * 100, [large, small])
    assert story.order[:45] == [0, *range(5, 26), 1, *range(26, 47), 2]


def test_batches_stay_short_while_they_keep_an_urgent_request_out(play):
    model = Model(0, 2, most_runs=1, most_rows=32, joining=EQUAL)
    calls = [Call(0, priority=LOW)] * 64 + [Call(1, priority=HIGH)]
    story = play(2, [model], calls, [Call(0)])
    assert [run.rows for run in story.runs[:4]] == [32, 1, 5, 5]


def test_a_higher_priority_starts_at_once_and_is_served_first(play):
    calls = [Call(0, priority=LOW)] * 4 + [Call(1)] * 3 + [Call(2, priority=HIGH)] * 3
    story = play(1, [Model(10)], calls, [Call(0)])
    assert (story.starts[4], story.starts[7]) == (1, 2)
    assert story.order == [0, 4, 7, 8, 9, 5, 6, 1, 2, 3]


def test_priorities_share_a_flooded_device_by_sixteens(play):
    calls = [Call(0, priority=priority) for priority in (HIGH, NORMAL, LOW) for _ in range(900)]
    story = play(1, [Model(1, most_runs=1)], calls, [Call(0)])
    assert Counter(call // 900 for call in story.order[:819]) == {HIGH: 768, NORMAL: 48, LOW: 3}


def test_models_share_time_and_not_turns(play):
    calls = [Call(0)] * 100 + [Call(0, model=1)] * 100
    story = play(1, [Model(1), Model(3)], calls, [Call(0), Call(0, model=1)])
    assert Counter(call // 100 for call in story.order[:80]) == {0: 60, 1: 20}


@pytest.mark.parametrize("load", [2, 10])
@pytest.mark.parametrize("batched", [False, True])
def test_under_overload_nearly_all_that_could_be_is_answered_in_time(play, load, batched):
    model = Model(8, 2, most_rows=8, joining=EQUAL) if batched else Model(10)
    capacity, rng, at, calls = 2 * 8 / 24 if batched else 2 / 10, random.Random(0), 0, []
    while at < 1500:
        calls.append(timed(at := at + rng.expovariate(load * capacity), 50))
    story = play(2, [model], calls, [Call(0)])
    in_time = sum(end <= calls[call].deadline for call, end in story.ends.items())
    assert in_time == len(story.ends)
    assert in_time >= (0.85 if batched else 0.98) * capacity * 1500
    assert Counter(story.left.values())["dropped"] > 0.9 * len(story.left)


def test_a_near_deadline_goes_first_and_a_far_one_keeps_its_place(play):
    calls = [Call(0)] * 20 + [timed(1, 30_000), timed(2, 40)]
    assert play(1, [Model(10)], calls, [Call(0)]).order == [0, 21, *range(1, 21)]


def test_a_request_that_would_be_late_still_runs_if_nobody_waits(play):
    assert play(1, [Model(10)], [timed(0, 5)], [Call(0)]).starts == {0: 0}


def test_a_shelved_request_runs_after_all_if_there_turns_out_to_be_time(play):
    calls = [Call(0), timed(1, 20), Call(2, model=1, leaves=10.5)]
    story = play(1, [Model(10), Model(10, most_runs=0)], calls, [Call(0)])
    assert (story.starts, story.left) == ({0: 0, 1: 10.5}, {2: "cancelled"})


def test_a_shelved_request_whose_caller_waits_on_is_run(play):
    story = play(1, [Model(10)], [Call(0), Call(1, deadline=12), Call(2)], [Call(0)])
    assert (story.order, story.left) == ([0, 2, 1], {})


def test_an_old_cost_refuses_nothing(play):
    calls = [timed(60_000, 5), Call(60_000, model=1)]
    assert play(2, [Model(10), Model(10)], calls, [Call(0)]).starts[0] == 60_000


TEXT = Model(1, 0.2, most_rows=32, joining=PADDED)


@pytest.mark.parametrize(
    ("lengths", "batches"),
    [
        ([5, 200, 7], [[5, 7], [200]]),
        ([10, 40, 11, 41], [[10, 11], [40, 41]]),
        ([100] * 7, [[100] * 3, [100] * 3, [100]]),
        ([1] * 40, [[1] * 32, [1] * 8]),
        ([1000, 1000], [[1000], [1000]]),
    ],
)
def test_requests_are_joined_where_padding_costs_less_than_a_run(play, lengths, batches):
    story = play(1, [TEXT._replace(most_runs=1)], [Call(0, length=n) for n in lengths])
    assert [sorted(lengths[call] for call in run.calls) for run in story.runs] == batches


def test_only_equal_keys_and_priorities_are_joined(play):
    calls = [Call(0, key=key, priority=p) for p in (NORMAL, LOW) for key in (1, 2, 1, 2, 0, 0)]
    story = play(1, [TEXT], calls)
    assert sorted(run.calls for run in story.runs) == [
        [0, 2],
        [1, 3],
        [4],
        [5],
        [6, 8],
        [7, 9],
        [10],
        [11],
    ]


def test_a_burst_is_spread_over_idle_slots(play):
    story = play(2, [TEXT], [Call(0, length=10)] * 20, [Call(0, length=10)])
    assert [(run.start, run.rows) for run in story.runs] == [(0, 10), (0, 10)]


def random_scene(rng):
    def model():
        joining, fixed = rng.randrange(3), rng.choice([0.01, 0.3, 5, 40])
        return Model(fixed, fixed / rng.choice([4, 100]), rng.choice([1, 2, 99]), 8, joining)

    models, at, calls = [model() for _ in range(rng.randint(1, 4))], 0, []
    for _ in range(250):
        at += rng.choice([0, 0, 0.1, 3])
        deadline = at + rng.choice([1, 30, 500]) if rng.random() < 0.3 else None
        leaves = rng.choice([deadline, deadline, None, None, None, at + rng.randrange(50)])
        extent = rng.choice([1, 1, 1, 3, 20]), rng.choice([1, 2, 3, 12, 60]), rng.randrange(3)
        calls.append(
            Call(at, rng.randrange(len(models)), rng.randrange(3), *extent, deadline, leaves)
        )
    return rng.choice([1, 2, 5]), models, calls


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_and_every_run_keeps_the_rules(play, seed):
    threads, models, calls = random_scene(random.Random(seed))
    story, rows, by_model = play(threads, models, calls), defaultdict(list), defaultdict(list)
    for run in story.runs:
        members = [calls[index] for index in run.calls]
        [(number, _, key)] = {(call.model, call.priority, call.key) for call in members}
        model = models[number]
        by_model[number].append(run)
        assert run.length == max(call.length for call in members)
        assert all(call.at <= run.start + 1e-6 for call in members)
        if len(members) > 1:
            assert key and model.joining and run.rows == sum(c.rows for c in members) <= 8
            assert model.joining == PADDED or {call.length for call in members} == {run.length}
        for index in run.calls:
            count = run.rows if len(members) == 1 else calls[index].rows
            rows[index] += range(run.first_row, run.first_row + count)
    for index, call in enumerate(calls):
        assert rows[index] == [*range(len(rows[index]) if index in story.left else call.rows)]
    assert all(calls[index].leaves is not None for index in story.left)
    assert most_at_once(story.runs) <= 4 * threads
    assert all(most_at_once(runs) <= models[n].most_runs for n, runs in by_model.items())


@pytest.mark.parametrize("seed", range(40))
def test_no_flood_starves_a_request(play, seed):
    """The flood would last twice as long as the request may take, and never lets up."""
    rng = random.Random(seed)
    threads, joining = rng.choice([1, 2]), rng.randrange(3)
    models = [Model(1, 0.1, rng.choice([1, 99]), 2, joining) for _ in range(3)]
    victim = Call(50, 0, rng.randrange(3), 1, rng.choice([1, 10, 40]))
    kinds = [(rng.randrange(3), rng.randrange(3), 1, rng.choice([1, 10])) for _ in range(3)]
    patience = rng.choice([None, 20])
    flood = [Call(n / 2, *rng.choice(kinds)) for n in range(16_000)]
    flood = [c._replace(deadline=patience and c.at + patience, leaves=c.at + 20) for c in flood]
    calls = sorted([victim, *flood], key=lambda call: call.at)
    story = play(threads, models, calls)
    assert story.starts[calls.index(victim)] < 4000


@pytest.mark.parametrize("priority", [HIGH, NORMAL])
def test_a_capped_backlog_saves_up_no_time_against_its_models_later_requests(play, priority):
    """Its neighbour has run for a second, which the backlog had no room to compete for."""
    backlog = [Call(0, priority=HIGH + NORMAL - priority)] * 3000
    calls = backlog + [Call(0, model=1, priority=LOW)] * 300 + [Call(1005, priority=priority)]
    story = play(2, [Model(10, most_runs=1), Model(10)], calls, [Call(0), Call(0, model=1)])
    assert story.starts[3300] <= (1020 if priority == HIGH else 1200)


def test_a_capped_models_priorities_keep_their_shares_beside_a_neighbour(play):
    calls = [Call(0, priority=priority) for priority in (HIGH, NORMAL) for _ in range(200)]
    calls += [Call(0, model=1, priority=LOW)] * 200
    story = play(2, [Model(10, most_runs=1), Model(10)], calls, [Call(0), Call(0, model=1)])
    own = [call // 200 for call in story.order if call < 400]
    assert Counter(own[:170]) == {HIGH: 160, NORMAL: 10}


def test_long_backlogs_save_up_no_time_while_short_runs_pass_them(play):
    calls = [Call(0, model=n) for n in (0, 1) for _ in range(100)] + [Call(1, model=2)] * 8000
    models, learn = [Model(40), Model(40), Model(0.5), Model(40)], [Call(0, n) for n in range(4)]
    story = play(2, models, [*calls, Call(1005, model=3)], learn)
    assert story.starts[8200] <= 1005 + 3 * 40


def token(at, **more):
    """A decoder's, which the simulation knows by its key."""
    return Call(at, key=99, **more)


def decoding(play, calls, cost=40):
    return play(2, [Model(cost, most_rows=8, joining=EQUAL)], calls, [token(0)])


def test_a_token_waits_for_the_run_under_way_and_for_its_callers(play):
    story = decoding(play, [token(0), token(0), token(10), token(41), token(42)])
    assert [(run.start, run.threads, run.calls) for run in story.runs] == [
        (0, 2, [0, 1]),
        (42, 2, [2, 3, 4]),
    ]


def test_a_token_waits_only_briefly_for_a_caller_that_does_not_come_back(play):
    assert 45 <= decoding(play, [token(0), token(10)]).starts[1] <= 49


@pytest.mark.parametrize("haste", [{"priority": HIGH}, {"deadline": 70}])
def test_a_token_in_a_hurry_does_not_wait_for_mates(play, haste):
    assert decoding(play, [token(0), token(10, **haste)]).starts[1] == 10


def test_the_tokens_of_a_quick_decoder_run_side_by_side(play):
    assert decoding(play, [token(0), token(1)], cost=4).starts[1] == 1


@pytest.mark.parametrize(("each", "rows"), [(0.06, 16), (1, 32)])
def test_light_steps_run_in_two_batches_for_each_thread(play, each, rows):
    steps = [Call(0, key=98)] * 64  # The simulation knows them by their key.
    story = play(2, [Model(0, each, most_rows=64, joining=EQUAL)], steps, steps[:1])
    assert story.runs[0].rows == rows
