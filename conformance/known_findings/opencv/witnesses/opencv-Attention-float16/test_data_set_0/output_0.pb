
BoutputJ<;