"""Pieces of the patterns that rules are made of.

A repeat that can run long is possessive. Any other keeps a place to backtrack to for each round, which takes a thousand
times the memory of the text. A group with such a repeat is atomic, `(?>...)*+`, because before Python 3.11.5 a plain
group consumed the text of the round that failed.
"""

IN_QUOTES = r'[^"\\\n]*+(?>\\.[^"\\\n]*+)*+'
QUOTED = f'"{IN_QUOTES}"?'  # the closing quote may have been cut off
SIZE = r"\d{1,12}(?:\.\d{1,9})? *[KMG]i?B"
