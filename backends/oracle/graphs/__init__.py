"""The formulas of the standard ops, one module for each family, and the evaluation of a graph that is made of them.

They judge the graphs of the fusion suite, a model of one standard node, and the nodes of a whole model. An element that
is "open" is not judged. These rules hold for all of them:

- Integers, booleans and strings are exact, also beyond 2⁵³. An integer overflow and a division by 0 are open.
- A NaN, or a float that overflows, is open. An exact infinity, such as Log(0), is judged.
- A comparison, ArgMax or TopK that the radii leave undecided is open. Where then allows both branches.
- Floor, Round, a cast to an integer and a nearest Resize may give either neighbour near a tie, and are exact elsewhere.
- CumSum and a scatter that adds follow the rules for sums. Small whole numbers add up exactly, so that one lost update
  fails.
- A sample of GridSample, DeformConv or RoiAlign at a coordinate that is NaN or infinite is open.
- A random op gives its mean, with a radius that any draw meets: the whole range, or ten standard deviations.

If a later node reads a tensor that has open elements, or an infinity that was made of finite numbers, the whole graph
is inconclusive, since kernels differ in what follows. It is inconclusive too if no element is left to judge. If a shape
or a branch depends on an undecided value, or a form of an op has no formula, an InputError says so.

tests/test_standard_node_tests.py holds the formulas against the node tests of the onnx package.
"""
