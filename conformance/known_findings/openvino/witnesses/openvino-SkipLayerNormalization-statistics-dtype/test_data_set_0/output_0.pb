
BoutputJžË´ƒ±