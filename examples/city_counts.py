"""City counts: the daily patterns of New York's departures, and the days that broke them."""

from importlib.resources import files

import thinstream as ts

modes = ["origin", "carrier", "when:hour"]
flights = ts.Stream(ts.StreamingCP(rank=4, loss="poisson"), modes, "when", every="1d")
flights.read(str(files("thinstream") / "data" / "flights.csv.gz")).flush()

for component in range(1, 5):
    tops = (" and ".join(str(m.label) for m in ms) for ms in flights.members(component, 2).values())
    print("Pattern {}: from {}, by {}, at hours {}".format(component, *tops))

days = sorted(zip(flights.slice_scores(), flights.slices(), strict=True), reverse=True)
for score, day in days[:3]:  # a blizzard closed the airports on 8 and 9 February
    print(f"{day} scores {score:.1f}")

ts.write_report(flights, "flights.html", title="Departures from New York")
ts.figures(flights)["activity"].savefig("flights.png")
print("Wrote flights.html and flights.png.")
