"""Latent semantic indexing: a search finds documents that lack its word but share its topic."""

import numpy as np

import thinstream as ts

DOCUMENTS = [
    "the car engine needs oil",
    "an automobile engine burns oil and fuel",
    "the car ran out of fuel on the road",
    "automobile traffic blocked the road",
    "bake the bread in a hot oven",
    "knead flour and yeast for bread",
    "the cake needs flour and an oven",
    "a comet crossed the orbit of the planet",
    "the telescope found a planet near a star",
    "a telescope tracked the comet",
]
STOP_WORDS = {"a", "an", "and", "for", "in", "needs", "of", "on", "out", "the"}

index = ts.Stream(ts.StreamingSVD(rank=3), ["term", "document"])
for document in DOCUMENTS:  # the index is current after each
    terms = [word for word in document.split() if word not in STOP_WORDS]
    index.update({"term": terms, "document": [document] * len(terms)})

found = [match.label for match in index.partners("term", "car", 4)]
print("A search for 'car':", *found, sep="\n  ")

# A longer query is folded in as if it were a document.
U, s, Vt = index.model.result()
query = U[index.ids("term", ["yeast", "cake"])].sum(axis=0)
nearest = np.argsort(-query @ (s[:, np.newaxis] * Vt))[:3]
recipes = [index.labels("document")[k] for k in nearest]
print("A search for 'yeast cake':", *recipes, sep="\n  ")
