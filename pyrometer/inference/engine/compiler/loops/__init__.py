"""A trace holds a Python loop unrolled. This rolls it up again, so that the code's size does not grow with its length.

    simplify   what each step computes alike is computed once, and a step's part of a long vector is one update
    wiring     the trace as arrays: what kind each call is, and which buffers it reads
    stretches  where the calls repeat, and where to cut them into steps
    rolling    the steps' few distinct blocks, and where each step finds its operands
    repeat     such a stretch as one kernel

The steps run in the trace's own order, and read their operands' addresses from a table. So no analysis of
dependences is needed, and any cut gives the same numbers: lags, nested loops and branches on data only change
how many blocks there are.
"""
