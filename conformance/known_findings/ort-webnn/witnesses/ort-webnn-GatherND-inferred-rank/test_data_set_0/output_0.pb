BoutputJ
y}y}y}y}¿