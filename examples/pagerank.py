"""Approximate PageRank from a low-rank model of the links, with one rank x rank solve.

The estimate is good where the pages of a site link alike, so that a few patterns hold most links.
"""

import numpy as np

import thinstream as ts

PAGES, RANK, DAMPING = 500, 10, 0.85

rng = np.random.default_rng(0)
source = rng.integers(0, PAGES, 300_000)
target = (source // 100 * 100 + rng.zipf(1.5, len(source))) % PAGES  # five sites, each with hubs

links, degrees = ts.StreamingSVD(RANK), np.zeros(PAGES)
for batch in np.array_split(np.column_stack([source, target]), 10):
    links.update(ts.Events(batch))
    degrees += np.bincount(batch[:, 0], minlength=PAGES)

# The ranks solve x (I - W Vt) = jump, and Woodbury's identity makes that a small system.
U, s, Vt = links.result()
W = DAMPING * U * s / degrees[:, np.newaxis]
jump = np.full(PAGES, (1 - DAMPING) / PAGES)
estimate = jump + jump @ W @ np.linalg.solve(np.eye(RANK) - Vt @ W, Vt)

steps = np.zeros((PAGES, PAGES))  # only to check the estimate
np.add.at(steps, (source, target), DAMPING / degrees[source])
exact = np.linalg.solve(np.eye(PAGES) - steps.T, jump)
for page in np.argsort(-estimate)[:5]:
    print(f"page {page:3}: about {estimate[page]:.4f}, exactly {exact[page]:.4f}")
