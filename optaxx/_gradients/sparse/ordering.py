"""Making a table's step wait for every lookup in it.

XLA writes a table in place only if it can see that all reads of the old table come first. Mostly
the gradient is computed from the rows, which settles that. But in `(table[ids] * x).sum()` it is
just `x`, and XLA would copy the whole table to keep the old rows for the loss.
"""

import collections
import graphlib
import math
from collections.abc import Mapping, Sequence

import jax

from optaxx._backends import meshes, scheduling
from optaxx._dtypes import is_float
from optaxx._gradients.interpreter import KEEPS_VALUES, Node
from optaxx._tables import map_rows, pooling
from optaxx._tables.arithmetic import waiting_for
from optaxx._tables.indexed_slices import IndexedSlices, ids_of

_LOOKUPS = "gather", pooling.pool.name, pooling.dots.name
_CUTS = "slice", "dynamic_slice", "split", "unstack"
_PARTS = *_CUTS, "squeeze", "reshape", "convert_element_type", *KEEPS_VALUES


def unordered_reads(
    outputs: Sequence[Node], gradients: Mapping[Node, Node]
) -> dict[Node, list[jax.Array]]:
    """Returns what the outputs read from each table in `gradients`, but its gradient does not.

    The first output is the loss.
    """
    graph = {}
    todo = list(outputs)
    while todo:
        node = todo.pop()
        if node not in graph:
            graph[node] = node.needs or node.operands
            todo += graph[node]
    order = list(graphlib.TopologicalSorter(graph).static_order())

    # A bit for each table whose gradient needs a node.
    bits = {table: 1 << i for i, table in enumerate(gradients)}
    needed_by = collections.defaultdict[Node, int](int)
    for table, gradient in gradients.items():
        needed_by[gradient] |= bits[table]
    for node in reversed(order):
        for source in graph[node]:
            needed_by[source] |= needed_by[node]

    searched = _searched(order)
    forms = {table: {table} for table in gradients}
    reads = {table: [] for table in gradients}
    for node in order:
        sources = [forms.get(source, set()) for source in graph[node]]
        for table in set().union(*sources):
            if node in searched or _is_a_form_of(table, node):
                forms.setdefault(node, set()).add(table)
            elif node.primitive in _CUTS:
                # XLA repeats these in each loop that uses them, so wait for the loss as well.
                reads[table] += [node.typed(), outputs[0].value]
            elif not needed_by[node] & bits[table] and is_float(node.value):
                reads[table].append(node.typed())
    return reads


def after_reads(reads: Sequence[jax.Array], x: IndexedSlices) -> IndexedSlices:
    """Returns `x`, with ids that are known only once the reads are.

    XLA removes a mere barrier too soon.
    """
    # Inside `shard_map`, the ids must not come to vary on more axes.
    reads = [read for read in reads if meshes.varying(read) <= meshes.varying(ids_of(x))]
    if not reads:
        return x
    x = x if ids_of(x).size else map_rows.no_rows(x)  # A deferred optimizer still writes rows.
    return waiting_for(scheduling.never_after(reads), x)


def _searched(nodes: Sequence[Node]) -> set[Node]:
    """Returns the parts that are cut out only for a lookup, as in `stack[0][ids]`.

    The nodes are in the order of their computing. XLA reads only the rows of such a part.
    """
    readers = collections.defaultdict(list)
    for node in nodes:
        for source in node.needs or node.operands:
            readers[source].append(node)

    searched = set()
    for node in reversed(nodes):
        is_only_searched = all(x.primitive in _LOOKUPS or x in searched for x in readers[node])
        if node.primitive in _PARTS and readers[node] and is_only_searched:
            searched.add(node)
    return searched


def _is_a_form_of(table: Node, node: Node) -> bool:
    """Whether a node that is made from the table is still most of it, as a cast or a product is."""
    if node.primitive in _LOOKUPS:
        return False
    if node.needs:
        return node.shape == table.shape
    return 2 * math.prod(node.shape) > math.prod(table.shape)
