"""Decides when everything runs: starts and waits, buckets, deferred gradients, compiled regions and recomputation.

Only the forward pass has an order to choose. Autograd runs backward in its reverse, so a node placed early runs late in
backward, and what lies between a Start and its Wait overlaps the collective in both passes. Each policy edits the one
Schedule, and takes the others' nodes as it finds them, so none excludes another.
"""

from __future__ import annotations

from autopar.ir import nodes as ir
from autopar.ir.sharded_graph import ShardedGraph
from autopar.passes.optimize.accumulated_gradients import accumulate_in_place
from autopar.passes.optimize.buckets import bucket_parameters
from autopar.passes.optimize.deferred_gradients import cover_activation_gradients, cover_parameter_gradients
from autopar.passes.optimize.recomputation import free_saved_tensors
from autopar.passes.optimize.regions import cut_regions
from autopar.passes.optimize.schedule import Schedule
from autopar.passes.optimize.shared_gathers import share_gathers
from autopar.search.target import Target

# The first moves gradients across the whole graph, which no region may then hold. The last sees all that saves tensors.
POLICIES = (
    cover_parameter_gradients,
    share_gathers,
    cut_regions,
    cover_activation_gradients,
    accumulate_in_place,
    bucket_parameters,
    free_saved_tensors,
)


def schedule(graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    order = Schedule(graph.nodes)
    outcomes = [outcome for policy in POLICIES for outcome in policy(order, graph, target)]
    graph.nodes = order.nodes
    return outcomes
