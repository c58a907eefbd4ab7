
BscaleJ¡8.¤£9