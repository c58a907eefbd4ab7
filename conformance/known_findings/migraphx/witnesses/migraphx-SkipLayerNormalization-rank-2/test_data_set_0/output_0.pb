
BoutputJ¹A´#b¸Å¸B4>¶q16zµÿ=0