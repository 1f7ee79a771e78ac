"""Similarity and communities: who belongs together in a stream of messages."""

import numpy as np

import thinstream as ts

rng = np.random.default_rng(0)
people = np.array([f"{team}-{n}" for team in ("sales", "legal", "lab") for n in range(40)])
mail = ts.Stream(ts.StreamingSVD(rank=3), ["from", "to"], shared_labels=True)

for _ in range(10):
    sender = rng.choice(120, 500, p=np.repeat([0.5, 0.3, 0.2], 40) / 40)
    team = np.where(rng.random(500) < 0.9, sender // 40, rng.integers(0, 3, 500))
    mail.update({"from": people[sender], "to": people[40 * team + rng.integers(0, 40, 500)]})

# Each person joins the component on which they load most.
component = np.abs(mail.model.result().U).argmax(axis=1)
communities = [np.array(mail.labels("from"))[component == k] for k in range(3)]
for members in communities:
    print(f"A community of {len(members)}: {', '.join(members[:4])}, ...")

alike = [match.label for match in mail.similar("from", "lab-7", 3)]
unmet = [match.label for match in mail.partners("from", "lab-7", 3, new=True)]
print(f"Most like lab-7: {', '.join(alike)}. Likely to hear from them first: {', '.join(unmet)}.")
