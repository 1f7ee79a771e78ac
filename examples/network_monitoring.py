"""Network monitoring: find a scan and a flood in a day of flows, without being told of either."""

import numpy as np

import thinstream as ts

rng = np.random.default_rng(0)
hosts = np.array([f"10.0.{n // 50}.{n % 50}" for n in range(300)])
flows = ts.Stream(ts.StreamingSVD(rank=6, half_life=21_600), ["src", "dst"], "when", scores=True)

for hour in range(24):
    src = rng.integers(0, 300, 2000)
    dst = src // 50 * 50 + rng.integers(0, 5, 2000)  # each subnet uses its five servers
    if hour == 13:
        src[500:660:2], dst[500:660:2] = 77, rng.permutation(300)[:80]  # 10.0.1.27 scans
    if hour == 20:
        src[900:1300], dst[900:1300] = rng.integers(0, 300, 400), 102  # all flood 10.0.2.2
    seconds = 3600 * hour + np.sort(rng.integers(0, 3600, 2000))
    when = np.datetime64("2025-03-01") + seconds.astype("timedelta64[s]")
    flows.update({"src": hosts[src], "dst": hosts[dst], "when": when})

for alert in flows.alerts(3):
    print(f"{alert.time}  {alert.score:4.1f}  {alert.reason}")

usual, odd = flows.score({"src": hosts[[7, 8]], "dst": hosts[[1, 251]], "when": when[[-1, -1]]})
print(f"Next, a flow within a subnet would score {usual:.1f}, and one across subnets {odd:.1f}.")
