"""Small graphs of standard ops, which an optimiser may fuse to a contrib op.

An optimiser that fuses a graph which is only nearly its pattern gives a wrong answer with a perfect kernel. So a
function in `patterns` writes a graph as exporters do, and `mutations` then change it into a near miss. Each result is a
valid model with its own right answer, whether it is fused or not.

A pattern's first graphs are its `walk`: each form unchanged, and each valid single mutation once. Only after that come
graphs with two or three mutations, in any form.

No pattern has a Loop, a local function or a random node. A contrib node in a pattern keeps its attributes and the types
and shapes of its operands, and only the nodes around it are mutated. A new pattern or kind of mutation gives a seed
other graphs, so it needs a new version of the suite.
"""
