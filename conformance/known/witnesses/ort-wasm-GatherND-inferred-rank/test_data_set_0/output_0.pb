
BoutputJ|<|<|<