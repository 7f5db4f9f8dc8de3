"""Estimate the costs in Rust's bus-engine model by maximum likelihood, from simulated choices.

The manager sees random cost shocks that we do not, which makes the choices those of the soft
optimum at temperature 1. Each trial of the costs solves that model, and JAX differentiates through
the solver twice: for Newton's method, and for the standard errors.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp

TRUE_COSTS = {"replacement_cost": 10.075, "maintenance_cost": 2.293}
BUSES, MONTHS = 400, 120


def choices(costs):
    mdp = jaxmdp.problems.bus_engine(replacement_cost=costs[0], maintenance_cost=costs[1])
    return mdp, jaxmdp.solve_soft(mdp, temperature=1.0)


def negative_log_likelihood(costs, counts):
    return -(counts * choices(costs)[1].log_policy).sum()


@jax.jit
def expansion(costs, counts):
    loss, gradient = jax.value_and_grad(negative_log_likelihood)(costs, counts)
    return loss, gradient, jax.hessian(negative_log_likelihood)(costs, counts)


def estimate(counts):
    """Costs, standard errors and the loss, from `[90, 2]` counts of kept and replaced engines."""
    costs = np.array([5.0, 1.0])
    for _ in range(30):
        loss, gradient, hessian = jax.device_get(expansion(costs, counts))
        covariance = np.linalg.inv(hessian)
        step, errors = covariance @ gradient, np.sqrt(np.diag(covariance))
        if (np.abs(step) < 1e-4 * errors).all():
            return costs, errors, loss
        costs = costs - step
    raise RuntimeError("Newton's method did not converge.")


@jax.jit
def simulate_counts(key, costs):
    mdp, solution = choices(costs)
    fleet = jaxmdp.simulate(jax.random.split(key, BUSES), mdp, solution.policy, MONTHS)
    return jnp.zeros((mdp.num_states, 2)).at[fleet.states[:, :-1], fleet.actions].add(1)


if __name__ == "__main__":
    counts = simulate_counts(jax.random.key(0), np.array(list(TRUE_COSTS.values())))
    print(f"{BUSES} buses had {counts[:, 1].sum():.0f} engines replaced in {MONTHS} months.\n")
    costs, errors, loss = estimate(counts)
    print(f"{'':18}{'true':>8}{'estimate':>10}{'error':>8}")
    for (name, truth), cost, error in zip(TRUE_COSTS.items(), costs, errors, strict=True):
        print(f"{name:18}{truth:8.3f}{cost:10.3f}{error:8.3f}")
    print(f"\nNegative log-likelihood: {loss:.3f}")
