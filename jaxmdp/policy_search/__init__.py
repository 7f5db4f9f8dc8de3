"""Gradient-based search over policies, with exact gradients."""

from jaxmdp.policy_search.loop import (
    SearchResult,
    SearchState,
    optimize_policy,
    search_step,
    start_search,
)

__all__ = ["SearchResult", "SearchState", "optimize_policy", "search_step", "start_search"]
