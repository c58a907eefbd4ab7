"""`compare --original`: is a converted model still the model that it was made from? `judge.py` lists the steps."""
