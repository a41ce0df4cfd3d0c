"""Find the text that is nearest in meaning to a question."""

import numpy as np

from engine import LLM

question = "Which animal purrs?"
texts = ["Bread is baked in ovens.", "A cat sleeps on the sofa.", "The train leaves at noon."]

with LLM("sentence-transformers/all-MiniLM-L6-v2") as llm:
    vectors = np.array([each.outputs.embedding for each in llm.embed([question, *texts])])

# This model's vectors have length 1, so a dot product is a cosine.
cosines = vectors[1:] @ vectors[0]
print(texts[cosines.argmax()])  # ... cat ...
