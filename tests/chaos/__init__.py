"""A seeded soak: sessions at work while processes and connections fail, then the checker.

The seed fixes the faults and their order. It cannot fix what each one happens to hit.
"""
