
ByJ•D