"""Chooses the cases of the corpus, and writes their recipes to `conformance/corpus/chosen.json`.

Over a thousand cases of each op are drawn. Those whose flat tolerance is at most four times the mean derived one are
preferred, and common forms to rare ones. As few and as small cases as possible are taken, which together:

- have each option of the op, pairs of options that both change the output, and sizes at and past vector widths;
- catch the planted defects, and each defect that the oracle can imitate;
- reach the kernels that quantize their activations, such as MatMulNBits with `accuracy_level` 4;
- show each known fault.

A case that would add little for its size is left out, so that the whole stays within 25 MB. Cases that were chosen
before are kept, so that their ids stay. Every runtime that has known faults is run, the optional ones included.
"""
