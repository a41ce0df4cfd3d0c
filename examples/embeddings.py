"""Find the text that is nearest in meaning to a question."""

import sys

import numpy as np

from engine import LLM

MODEL = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"

question = "Which animal purrs?"
texts = ["Bread is baked in ovens.", "A cat sleeps on the sofa.", "The train leaves at noon."]

with LLM(MODEL) as llm:
    vectors = np.array([each.outputs.embedding for each in llm.embed([question, *texts])])

vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)  # So that a dot product is a cosine.
cosines = vectors[1:] @ vectors[0]
print(texts[cosines.argmax()])  # ... cat ...
