from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp.interop import from_gymnasium


@pytest.fixture
def gymnasium():
    return pytest.importorskip("gymnasium")


def make(gymnasium, name, **options):
    return gymnasium.make(
        max(id for id in gymnasium.registry if id.startswith(f"{name}-v")), **options
    )


def sweep_the_table(table, discount):
    values = [0.0] * len(table)
    for _ in range(250):
        values = [
            max(
                sum(p * (r + discount * values[t] * (not done)) for p, t, r, done in outcomes)
                for outcomes in table[state].values()
            )
            for state in range(len(table))
        ]
    return np.array(values)


def test_taxi(gymnasium):
    env = make(gymnasium, "Taxi")
    mdp = from_gymnasium(env, 0.99)
    solution = jaxmdp.solve(mdp)
    assert mdp.num_states == 501
    assert_allclose(np.dot(mdp.initial, np.asarray(solution.values)), 6.33, atol=0.005)
    found = jaxmdp.solve(mdp.replace(discount=0.9)).values
    assert_allclose(found[:500], sweep_the_table(env.unwrapped.P, 0.9), atol=2e-4)


@pytest.mark.parametrize(("name", "size"), [("FrozenLake", 16), ("CliffWalking", 48)])
def test_environments_that_need_no_end_state(gymnasium, name, size):
    env = make(gymnasium, name, is_slippery=True)
    mdp = from_gymnasium(env, 0.9)
    assert mdp.num_states == size
    assert_array_equal(mdp.initial, env.unwrapped.initial_state_distrib)
    expected = sweep_the_table(env.unwrapped.P, 0.9) * ~np.asarray(mdp.terminal)
    assert_allclose(jaxmdp.solve(mdp).values, expected, atol=1e-5 * np.abs(expected).max())


def test_termination_belongs_to_the_transition():
    table = {
        0: {0: [(0.25, 1, 4.0, True), (0.25, 1, 0.0, False), (0.5, 1, 2.0, False)]},
        1: {0: [(1.0, 1, 1.0, False)]},
    }
    mdp = from_gymnasium(SimpleNamespace(P=table), 0.5)
    assert_allclose(jaxmdp.evaluate(mdp), [2.75, 2, 0], rtol=1e-6)


def test_without_a_start_distribution_any_state_may_start():
    table = {0: {0: [(1.0, 1, 1.0, False)]}, 1: {0: [(1.0, 0, 5.0, True)]}}
    assert_allclose(jaxmdp.evaluate(from_gymnasium(SimpleNamespace(P=table), 0.9)), [5.5, 5, 0])


def test_what_the_table_leaves_out_is_refused(gymnasium):
    scaled = gymnasium.wrappers.TransformReward(make(gymnasium, "FrozenLake"), lambda r: 2 * r)
    refusals = [
        (make(gymnasium, "CartPole"), "no transition table"),
        (make(gymnasium, "Taxi", fickle_passenger=True), "fickle_passenger"),
        (scaled, "TransformReward"),
        (SimpleNamespace(P={0: {0: [(1.0, -1, 0.0, False)]}}), "leads to state -1"),
    ]
    for env, message in refusals:
        with pytest.raises(ValueError, match=message):
            from_gymnasium(env, 0.9)
