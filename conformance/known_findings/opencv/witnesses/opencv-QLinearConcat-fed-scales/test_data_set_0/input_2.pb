B	inputs[0]J
