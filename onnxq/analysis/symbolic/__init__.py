"""Work out shapes and masks as formulas, which hold for every size and value of the inputs.

A probe shows what a graph does at one size. These modules carry the sizes as symbols instead, and
give up on any op that has no rule here. docs/attention.md states the rules and the argument.
"""
