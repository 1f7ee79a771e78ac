"""Triangle counts of a growing graph, as trace(A³) / 6 of its low-rank model.

The estimate is good where a few eigenvalues dominate, as they do with dense communities.
"""

import numpy as np

import thinstream as ts

rng = np.random.default_rng(0)
group = np.arange(400) // 80
linked = rng.random((400, 400)) < np.where(group[:, np.newaxis] == group, 0.6, 0.01)
edges = rng.permutation(np.argwhere(np.triu(linked, 1)))

graph = ts.StreamingSVD(rank=5)
A = np.zeros((400, 400))  # only to check the estimate
for batch in np.array_split(edges, 4):
    both_ways = np.concatenate([batch, batch[:, ::-1]])
    graph.update(ts.Events(both_ways))
    U, s, Vt = graph.result()
    estimate = np.trace(np.linalg.matrix_power(Vt @ U * s, 3)) / 6

    A[*both_ways.T] = 1
    exact = np.trace(A @ A @ A) / 6
    print(f"{A.sum() / 2:6,.0f} edges: about {estimate:7,.0f} triangles, exactly {exact:7,.0f}")
