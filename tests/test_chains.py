import functools
import json
import math
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components

from jaxmdp import chains
from tests import reference
from tests.test_simulation import KEY, assert_frequencies, count

RARE = Fraction(1, 2**30)


def case(name):
    return json.loads((Path(__file__).parent / "cases" / f"chain_{name}.json").read_text())


def random_chain(rng, size):
    """Exact fractions, with cycles, several closed classes, and some very rare steps."""
    rows = np.full((size, size), Fraction(0))
    phases, absorbing = min(size, rng.integers(1, 4)), rng.choice([0, 0.3])
    for state, row in enumerate(rows):
        allowed = np.flatnonzero(np.arange(size) % phases == (state + 1) % phases)
        allowed = [state] if rng.random() < absorbing else allowed
        for target in rng.choice(allowed, rng.integers(1, 4)):
            row[target] += RARE if rng.random() < 0.1 else int(rng.integers(1, 5))
    return rows / rows.sum(1, keepdims=True)


def solve_exactly(matrix, vectors):
    table = np.column_stack([matrix, vectors]) + Fraction(0)
    for k in range(len(table)):
        pivot = k + np.flatnonzero(table[k:, k])[0]
        table[[k, pivot]] = table[[pivot, k]]
        row = table[k] / table[k, k]
        table -= np.outer(table[:, k], row)
        table[k] = row
    return table[:, len(table) :]


def exact_answers(matrix, targets):
    size, eye, edges = len(matrix), np.eye(len(matrix), dtype=int), matrix > 0

    def total(live, vectors):
        return solve_exactly(eye - matrix * live[:, None], (vectors.T * live).T)

    def reaches(edges):
        return np.linalg.matrix_power(edges | (eye > 0), size)

    def numbered(labels):
        order = list(dict.fromkeys(labels[labels >= 0]))
        return np.array([order.index(label) if label >= 0 else -1 for label in labels])

    classes = numbered(connected_components(edges, connection="strong")[1])
    transient = (reaches(edges) & (classes[:, None] != classes)).any(1)
    closed = numbered(np.where(transient, -1, classes))
    members = (closed[:, None] == np.arange(size)).astype(int)
    stationary = np.full((size, size), Fraction(0))
    for label in range(closed.max() + 1):
        inside = closed == label
        balance = (eye - matrix)[np.ix_(inside, inside)].T + 1
        stationary[label, inside] = solve_exactly(balance, np.ones(inside.sum(), int))[:, 0]
    absorption = members + total(transient, matrix @ members)
    may_hit = reaches(edges)[:, targets].any(1) & ~targets
    hit = targets * 1 + total(may_hit, matrix @ (targets * 1))[:, 0]
    hit_time = total((hit == 1) & ~targets, np.ones(size, int))[:, 0]
    returns = np.array([np.linalg.matrix_power(edges, n).diagonal() for n in range(3 * size)])
    return {
        "communicating_classes": classes,
        "recurrent_classes": closed,
        "period": [math.gcd(*np.flatnonzero(times)) for times in returns.T],
        "stationary_distribution": (absorption @ stationary)[0],
        "stationary_distributions": stationary,
        "absorption_probabilities": absorption,
        "absorption_times": total(transient, np.ones(size, int))[:, 0],
        "hitting_probabilities": hit,
        "hitting_times": np.where(hit == 1, hit_time, np.inf),
    }


@functools.cache
def examples(size, number=40):
    rng = np.random.default_rng(size)
    matrices = [random_chain(rng, size) for _ in range(number)]
    targets = rng.random((number, size)) < 0.25
    answers = list(map(exact_answers, matrices, targets, strict=True))
    expected = {name: np.float64([answer[name] for answer in answers]) for name in answers[0]}
    return np.float64(matrices), targets, expected


@pytest.mark.slow
def test_every_entry_matches_exact_fractions():
    matrices, targets, expected = examples(6)
    assert {0, 1, 2, 3} <= set(expected["period"].flat)
    assert expected["recurrent_classes"].max() > 1
    extra = dict.fromkeys(["hitting_probabilities", "hitting_times"], (targets,))
    extra["stationary_distribution"] = (np.eye(6)[0],)
    for name, answer in expected.items():
        found = getattr(chains, name)(matrices, *extra.get(name, ()))
        assert_allclose(found, answer, rtol=1e-5, err_msg=name)


def test_agreement_with_quantecon():
    markov = pytest.importorskip("quantecon.markov")
    matrices, *_ = examples(6)
    functions = chains.communicating_classes, chains.recurrent_classes, chains.period
    results = jax.device_get([f(matrices) for f in (*functions, chains.stationary_distributions)])
    for matrix, classes, closed, periods, stationary in zip(matrices, *results, strict=True):
        # Its dense graphs drop steps rarer than 1e-8.
        graph = markov.MarkovChain(reference.distribution(matrix > 0))
        for labels, groups in (
            (classes, graph.communication_classes_indices),
            (closed, graph.recurrent_classes_indices),
        ):
            ours = [np.flatnonzero(labels == k).tolist() for k in range(labels.max() + 1)]
            assert ours == sorted(map(sorted, groups))
        assert np.lcm.reduce(periods[closed >= 0]) == graph.period
        if matrix[matrix > 0].min() > 1e-6:
            theirs = markov.MarkovChain(matrix).stationary_distributions
            theirs = theirs[np.argsort((theirs > 0).argmax(1))]
            assert_allclose(stationary[: len(theirs)], theirs, rtol=1e-5)


def test_the_stationary_cases(dtype):
    coupled, split = case("nearly_decomposable"), case("two_closed_classes")
    found = chains.stationary_distributions([coupled["transition"], split["transition"]])
    expected = np.zeros((2, 4, 4))
    expected[0, 0] = coupled["expected"]["distribution"]
    expected[1, :2] = split["expected"]["distributions"]
    assert found.dtype == dtype
    assert_allclose(found, expected, rtol=reference.RTOL[dtype])
    with pytest.raises(ValueError, match=r"transition\[0\] sums to 1.3.*transposed"):
        chains.stationary_distribution(case("column_stochastic")["transition"])


def test_ways_out_that_underflow():
    rare = 1e-25
    ends = [[0, 0, 1, rare], [0, 0, 0, 1], [1e-3, 0, 1 - 1e-3, 0], [0, rare, 0, 1]]
    leaky = [[0, rare, 1, 0], [0, 1, 0, 0], [rare, 0, 1, 0], [0, 0, 1, 0]]
    found = chains.stationary_distribution([ends, leaky])
    assert_allclose(found, [[0, rare, 0, 1], [0, 1, 0, 0]], rtol=1e-5)


@pytest.mark.parametrize("steps", [0, 5, 10**9 + 1])
def test_distribution_after(steps):
    matrices, *_ = examples(6)
    power, square = np.eye(6), matrices
    for bit in reversed(f"{steps:b}"):
        power = power @ square if bit == "1" else power
        square = reference.distribution(square @ square)
    found = chains.distribution_after(matrices, steps, np.eye(6)[1])
    assert_allclose(found, np.broadcast_to(power, matrices.shape)[:, 1], atol=2e-6)


def test_mixing_time(rng):
    lazy = [
        np.eye(4) * (1 - p) + p * rng.dirichlet(np.ones(4), 4) for p in np.geomspace(1, 2e-3, 20)
    ]
    tolerances = rng.uniform(0.01, 0.5, len(lazy))
    expected = []
    for matrix, tolerance in zip(lazy, tolerances, strict=True):
        limit, power, steps = np.linalg.matrix_power(matrix, 2**20), np.eye(4), 0
        while np.abs(power - limit).sum(1).max() / 2 > tolerance:
            power, steps = power @ matrix, steps + 1
        expected.append(steps)
    # Half of the distance is left at the start, and it decays by 2e-12 a step.
    slow = np.kron([[1, 1e-12], [1e-12, 1]], np.full((2, 2), 0.5))
    others = [slow, np.eye(4), np.roll(np.eye(4), 1, 0), np.eye(4)[[1, 2, 3, 3]]]
    found = chains.mixing_time(np.array(lazy + others), [*tolerances, *[0.25] * 4])
    assert_array_equal(found[:-4], expected)
    assert_allclose(found[-4:], [np.log(2) / 2e-12, np.inf, np.inf, 3], rtol=1e-5)


@pytest.mark.slow
def test_derivatives_and_traced_faults():
    @jax.jit
    @jax.vmap
    @jax.jacrev
    def slopes(p):
        switch = jnp.array([[1 - p, p], [0.2, 0.8]])
        ruin = jnp.array([[1, 0, 0], [p, 0.8 - p, 0.2], [0, 0, 1]])
        return [
            chains.stationary_distribution(switch)[1],
            chains.absorption_probabilities(ruin)[1, 0],
            chains.distribution_after(switch, 2, [1, 0])[1],
        ]

    found = np.array(slopes(np.array([0.3, -0.3])))
    assert_allclose(found[:, 0], [0.8, 0.8, 1.2], rtol=1e-5)
    assert np.isnan(found[:, 1]).all()


def test_paths_follow_the_chain_and_recover_it(rng):
    matrix = reference.distribution(rng.random((5, 5)) * (rng.random((5, 5)) < 0.6) + np.eye(5))
    initial = np.array([0.3, 0, 0.1, 0.6, 0])
    paths = np.asarray(chains.sample_paths(jax.random.split(KEY, 3000), matrix, 20, initial))
    assert_frequencies(count((5,), paths[:, 0]), initial)
    assert_frequencies(count((5, 5), paths[:, :-1].ravel(), paths[:, 1:].ravel()), matrix)

    gaps = np.where(rng.random(paths.shape) < 0.1, -1, paths)
    seen = (gaps[:, :-1] >= 0) & (gaps[:, 1:] >= 0)
    counts = count((6, 6), gaps[:, :-1][seen], gaps[:, 1:][seen])
    assert_allclose(chains.estimate(gaps, 6, prior=2), reference.distribution(counts + 2), 1e-6)
    assert_allclose(chains.estimate(gaps, 6)[5], 1 / 6)


def test_traced_faults_in_paths():
    @jax.jit
    @jax.vmap
    def run(stay, state):
        path = chains.sample_paths(KEY, jnp.eye(2) * stay, 2, state=state)
        return path, chains.estimate(jnp.stack([state, state]), 2)

    paths, estimates = run(np.array([1, 0.5, 1]), np.array([1, 1, 2]))
    assert_array_equal(paths, [[1] * 3, [-1] * 3, [-1] * 3])
    assert_array_equal(np.isnan(estimates).all((1, 2)), [False, False, True])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chains.period(np.ones((2, 3, 2))), "policy_transition"),
        (lambda: chains.sample_paths(KEY, [[2, -1], [0, 1]], 1), r"transition\[0, 1\] is -1"),
        (lambda: chains.stationary_distribution(np.eye(2), [1, 1]), "initial sums to 2"),
        (lambda: chains.stationary_distribution(np.eye(2), 1), "one_hot"),
        (lambda: chains.hitting_times(np.eye(3), [2]), "not a list of indices"),
        (lambda: chains.mixing_time(np.eye(2), 0), "tolerance is 0"),
        (lambda: chains.distribution_after(np.eye(2), 1.5), "steps is 1.5"),
        (lambda: chains.sample_paths(KEY, np.eye(2), 1, [1, 0], state=0), "not both"),
        (lambda: chains.estimate([0, 2], 2), r"paths\[1\] is 2"),
        (lambda: chains.estimate([0, 1], 2, prior=-1), "prior is -1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
