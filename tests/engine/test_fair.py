"""The rule itself, on a resource that serves one use at a time."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.engine.fair import FairShares, Flow
from callboard.engine.heap import Heap


def serve(shares, uses, cost=lambda flow: 1):
    served = Counter()
    for _ in range(uses):
        flow = next(shares.order())
        shares.charge(flow, cost(flow))
        served[flow] += cost(flow)
    return served


def waiting(*flows, **options):
    shares = FairShares(1, **options)
    shares.set_waiting(flows)
    return shares


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 30)), min_size=1, max_size=40), st.integers(1, 300)
)
def test_the_most_urgent_has_four_fifths_at_every_moment(pairs, uses):
    served = serve(waiting(*(flows := {Flow(*pair) for pair in pairs})), uses)
    assert sum(count for flow, count in served.items() if flow.priority == min(flows).priority) >= 0.8 * uses


def test_the_less_urgent_divide_the_rest_by_the_same_rule():
    served = serve(
        waiting(*(flows := [Flow(priority, "") for priority in range(3)]), urgent_share=0.8), 10_000
    )
    assert [served[flow] for flow in flows] == pytest.approx([8000, 1600, 400], rel=0.01)


@given(st.lists(st.tuples(st.floats(0.2, 5), st.floats(0.1, 3)), min_size=2, max_size=5))
def test_tenants_share_by_weight_whatever_their_uses_cost(tenants):
    flows = [Flow(0, number) for number in range(len(tenants))]
    served = serve(
        waiting(*flows, weight=lambda tenant: tenants[tenant][0]), 500, lambda flow: tenants[flow.tenant][1]
    )
    for_weight = [served[flow] / tenants[flow.tenant][0] for flow in flows]
    assert max(for_weight) - min(for_weight) <= max(cost / weight for weight, cost in tenants) + 1e-6


@pytest.mark.parametrize("late", [Flow(0, "late"), Flow(1, "late")])
def test_neither_being_idle_nor_being_alone_counts(late):
    fresh, used = waiting(Flow(0, ""), late), waiting(Flow(0, ""), late)
    used.leave(late)
    serve(used, 1000)
    used.wait(late)
    assert serve(used, 60)[late] == pytest.approx(serve(fresh, 60)[late], abs=2)


def test_a_priority_that_cannot_use_its_credit_hoards_none():
    shares = waiting(Flow(0, ""), Flow(1, ""))
    for _ in range(1000):
        shares.charge(Flow(0, ""), 1)
    assert serve(shares, 10)[Flow(1, "")] <= 4


def test_those_that_have_left_are_forgotten():
    shares = waiting(stays := Flow(0, "stays"))
    for number in range(5000):
        for flow in (Flow(0, number), Flow(1 + number, "")):
            shares.wait(flow)
            shares.charge(flow, 5)
            shares.leave(flow)
    assert list(shares.order()) == [stays]
    assert len(shares._levels) + len(shares._levels[0].tags) < 300


@given(st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers(0, 9))))
def test_a_heap_is_read_in_order_of_its_latest_ranks(changes):
    heap, ranks = Heap(), {}
    for item, rank in changes:
        ranks[item] = rank
        heap.discard(item) if rank is None else heap.set(item, ((rank,), item))
    assert list(heap) == sorted(
        (item for item in ranks if ranks[item] is not None), key=lambda item: (ranks[item], item)
    )
