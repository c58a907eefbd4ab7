"""What the formulas are written with. It imports nothing else of the oracle.

Float inputs arrive as `bounded.Bounded` arrays, and `functions` has NumPy's functions for them. A formula says more
with these:

- `functions.stored(x)` marks an intermediate that a kernel may store in the model's 16-bit dtype.
- `functions.either(a, b, where)` accepts both results where a near tie can go either way.
- `expected.Output(x, open=mask)` leaves unjudged the elements that the spec leaves open. With `spare_from=(axis,
  length)` a cache may have any amount of spare room, and `dtype` gives a type that no input tells.
- `context.reading(THE_SPECS, ANOTHER)` marks a place where correct runtimes differ by design.
- `context.defect(NAME)` marks a place where a runtime could be wrong in a way that has a name.
- `context.observed(output, shape)` gives the backend's own output. A recurrence restarts each step from it, and a
  random or tied choice follows it if it is admissible. `context.other_answers_if` says whether the case really has such
  a choice.
"""
