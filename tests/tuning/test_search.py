"""The schedules that an exact run suggests, and the search among them."""

import itertools

import numpy as np
import pytest

from surestep.tuning.candidates import Candidates
from surestep.tuning.recording import Trajectory
from surestep.tuning.search import Search


def trajectory(outputs):
    return Trajectory(len(outputs), -np.arange(len(outputs), dtype=float), outputs @ outputs.T)


def wandering(steps):
    return np.random.default_rng(0).normal(size=(steps, 5)).cumsum(0)


def simulated_error(outputs, schedule, extrapolates):
    total = 0
    for index, (full, end) in enumerate(itertools.pairwise([*schedule, len(outputs)])):
        before = schedule[index - 1]
        slope = (outputs[full] - outputs[before]) / (full - before) if extrapolates and index else 0
        errors = [outputs[full] + (step - full) * slope - outputs[step] for step in range(full, end)]
        total += np.linalg.norm(sum(errors))
    return total


@pytest.mark.parametrize("extrapolates", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4, 9])
def test_the_best_schedule_is_that_of_an_exhaustive_search(count, extrapolates):
    outputs = wandering(9)
    every = [(0, *rest) for rest in itertools.combinations(range(1, 9), count - 1)]
    expected = min(every, key=lambda schedule: simulated_error(outputs, schedule, extrapolates))
    assert Candidates([trajectory(outputs)], [extrapolates]).best(count, 0) == expected


def test_denoisers_that_take_turns_each_start_in_full():
    candidates = Candidates([trajectory(wandering(4)), trajectory(wandering(6))], [True, True])
    schedules = [candidates.best(2, 0), candidates.best(5, 3), candidates.even(3)]
    assert all({0, 4} <= set(each) for each in schedules + candidates.neighbours(schedules[1]))


@pytest.mark.parametrize(("bound", "count"), [(0, 1), (7, 7), (20, 20), (27, 27), (28, None)])
def test_the_search_finds_the_fewest_steps(bound, count):
    found = Search(Candidates([trajectory(wandering(28))], [True]), len, bound, lambda: True).fewest_steps()
    assert (found and len(found)) == count


def test_the_search_stops_in_time_with_a_schedule_that_it_has_run():
    tried = []
    candidates = Candidates([trajectory(wandering(28))], [True])
    search = Search(candidates, lambda each: tried.append(each) or len(each), 7, lambda: len(tried) < 4)
    found = search.fewest_steps()
    assert len(tried) == 4 and found in tried and len(found) >= 7
