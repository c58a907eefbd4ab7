"""One module per subcommand, with its help as docstring, `add_arguments(parser)` and `main(options)`.

All are imported for `--help`, so each imports what is heavy inside `main`.
"""
