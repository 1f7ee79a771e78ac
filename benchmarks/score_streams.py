"""Streams with known anomalies, for `benchmarks.scores`. Each is (coords, times, is_anomalous)."""

import numpy as np


def forum(events=60_000, seed=0):
    """Members join in waves, post in sessions and drift away. About two pairs in three are new."""
    rng = np.random.default_rng(seed)
    zeal, joined, partners, rows, now = [], [], [], [], 0.0

    def join(count):
        zeal.extend(rng.lognormal(0, 1.2, count))
        joined.extend([len(rows)] * count)
        partners.extend([] for _ in range(count))

    join(30)
    while len(rows) < events:
        join(rng.integers(5, 60) if rng.random() < 0.15 else rng.poisson(2))
        presence = np.array(zeal) * (1 + (len(rows) - np.array(joined)) / 500) ** -0.9
        presence /= presence.sum()
        online = rng.choice(len(zeal), 20, p=presence)
        pace = rng.lognormal(4, 0.7)
        writers, others = rng.choice(online, 100), rng.choice(len(zeal), 100, p=presence)
        for writer, other, luck in zip(writers, others, rng.random(100), strict=True):
            if luck < 0.3 and partners[writer]:
                other = partners[writer][-min(rng.geometric(0.3), len(partners[writer]))]
            elif luck > 0.8:
                other = rng.choice(online)
            partners[writer].append(other)
            partners[other].append(writer)
            now += rng.exponential(pace)
            rows.append((writer, other, int(now)))
    table = np.array(rows[:events])
    return table[:, :2], table[:, 2].astype(float)


def board(events=100_000, seed=0):
    """Users post to threads that flare and die. A newcomer starts with a burst of posts."""
    rng = np.random.default_rng(seed)
    users = np.arange(events) % 200
    starts = np.flatnonzero(rng.random(events) < 0.02)
    known = 200 + np.searchsorted(starts, np.arange(events))
    users[200:] = (known * rng.random(events) ** 2)[200:]
    for newcomer, start in enumerate(starts, 200):
        rows = start + rng.integers(0, 150, rng.geometric(1 / 15))
        users[rows[rows < events]] = newcomer
    latest = 300 + np.arange(events) // 25
    ages = np.where(
        rng.random(events) < 0.5, rng.geometric(0.03, events), latest * rng.random(events)
    )
    threads = np.abs(latest - ages).astype(int) + events
    return np.column_stack([users, threads]), np.cumsum(rng.exponential(30, events)).round()


def communities(events=40_000, seed=0, groups=8, size=100):
    """Groups that keep to themselves, but for one event in 200, which is the anomaly."""
    rng = np.random.default_rng(seed)
    truth = (rng.random(events) < 0.005) & (np.arange(events) > events // 4)
    home = rng.integers(0, groups, events)
    away = (home + truth * rng.integers(1, groups, events)) % groups
    coords = np.column_stack([home, away + groups]) * size + rng.integers(0, size, (events, 2))
    return coords, np.arange(events, dtype=float), truth


def blocks(coords, times, seed, sides=(3, 5), moved=60, among=400, count=30, draw="evenly"):
    """`count` times, move `moved` of `among` consecutive events onto a block of known labels.

    `draw` takes the labels "evenly" or by how "popular" they are; "new" invents the senders.
    """
    rng = np.random.default_rng(seed)
    planted, truth = coords.copy(), np.zeros(len(coords), bool)
    for start in rng.integers(len(coords) // 10, len(coords) - among, count):
        rows = start + rng.choice(among, moved, replace=False)
        for mode, side in enumerate(sides):
            known, uses = np.unique(coords[:start, mode], return_counts=True)
            chosen = rng.choice(
                known, side, False, uses / uses.sum() if draw == "popular" else None
            )
            if draw == "new" and mode == 0:
                chosen = planted.max() + 1 + np.arange(side)
            planted[rows, mode] = rng.choice(chosen, moved)
        truth[rows] = True
    return planted, times, truth


def floods(coords, times, seed, size=500, among=100, count=10):
    """`count` times, add `size` repeats of an earlier event while `among` others pass."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(len(coords) // 10, len(coords) - among, count)
    places = (starts[:, None] + rng.integers(0, among, (count, size))).ravel()
    repeats = np.repeat(coords[rng.integers(0, starts)], size, axis=0)
    return (
        np.insert(coords, places, repeats, axis=0),
        np.insert(times, places, times[places]),
        np.insert(np.zeros(len(coords), bool), places, True),
    )
