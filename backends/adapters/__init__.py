"""One file per runtime. Those whose names begin with `_` are their helpers, which travel with a saved case."""
