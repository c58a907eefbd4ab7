
BinputJ.;™º¿­