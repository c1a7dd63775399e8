"""Decoding a stream whose bytes are split at random."""

import random

from tenure.llm.draft import Draft
from tenure.llm.protocols import PROTOCOLS


def decode(stream, seed=0, protocol="chat"):
    draft, rng, position = Draft(), random.Random(seed), 0
    decoder = PROTOCOLS[protocol].decoder(draft)
    while position < len(stream):
        decoder.feed(stream[position : (position := position + rng.choice([1, 2, 7, 300]))])
    decoder.end()
    return draft
